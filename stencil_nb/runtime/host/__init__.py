"""The callbacks that instrumented code makes while Python runs it."""
