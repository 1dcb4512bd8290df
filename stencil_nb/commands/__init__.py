"""What each command of `stencil-nb` does. `cli.py` reads their arguments."""


class CommandError(Exception):
    """The command cannot go on. The message is shown without a traceback."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class BadInput(CommandError):
    """Its exit status is that of a bad argument, and Python's for a script that it cannot open."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 2)
