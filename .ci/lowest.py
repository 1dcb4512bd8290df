"""Print pip constraints that hold each package to the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

TESTED = ("notebook", "lab", "jax", "mpi")

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text("utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + [each for name in TESTED for each in extras[name]]:
    if bound := re.match(r"([\w-]+)>=([\d.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
