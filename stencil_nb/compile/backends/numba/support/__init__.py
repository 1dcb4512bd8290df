"""The native code that every program shares, written in the language that `llvm/` lowers."""
