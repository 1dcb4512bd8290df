"""Where compiled code is kept between processes."""

import os
from pathlib import Path

import platformdirs

CACHE_VARIABLE = "STENCIL_NB_CACHE"


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("stencil_nb"))
