"""The abstract interpreter: it walks the user's syntax tree, and emits IR in place of running it."""
