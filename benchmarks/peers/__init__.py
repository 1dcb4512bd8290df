"""The workloads rewritten for other tools.

Each module has a function for each of its workloads. It takes the starting variables, compiles what it can,
and returns a `Contender`. Every peer gets as many threads as we do.
"""

import importlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
from dataclasses import dataclass

from harness import float_mode_restored


@dataclass(frozen=True)
class Peer:
    module: str
    package: str | None
    compiler: str | None
    workloads: tuple[str, ...] = ("jacobi2d", "heat3d")

    def is_installed(self):
        has_package = not self.package or importlib.util.find_spec(self.package)
        return bool(has_package and (not self.compiler or shutil.which(self.compiler)))

    def version(self):
        if self.package:
            return importlib.metadata.version(self.package)
        number = subprocess.check_output([self.compiler, "-dumpversion"], text=True).strip()
        return f"by {self.compiler} {number}"

    def contender(self, workload, start):
        with float_mode_restored():
            return getattr(importlib.import_module(f"peers.{self.module}"), workload)(start)


PEERS = {
    "C/OpenMP": Peer(
        "in_c",
        None,
        "gcc",
        ("jacobi2d", "jacobi2d_residual", "heat3d", "acoustic3d", "red_black", "wave_loops"),
    ),
    "Numba prange": Peer("in_numba", "numba", None),
    "Devito": Peer("in_devito", "devito", "gcc"),
    "pystencils": Peer("in_pystencils", "pystencils", "g++"),
    "Plain JAX": Peer("in_jax", "jax", None),
}
