from stencil_nb.cli import main

main()
