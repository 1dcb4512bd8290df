"""`exp`, `log`, `sin` and their kin, as formulas without branches, which work on whole vectors."""

from stencil_nb.compile.backends.numba.llvm.vector_math import exp_log, trigonometry

FORMULAS = exp_log.FORMULAS | trigonometry.FORMULAS
