"""How ranks fail."""

from stencil_nb.compile.errors import TargetError


class RankError(TargetError):
    """The ranks did not start, or one of them died or raised."""
