import sys

from stencil_nb.cli import main

sys.exit(main())
