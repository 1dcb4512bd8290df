"""`exp`, `log`, `sin` and their kin, as formulas that LLVM can vectorise."""
