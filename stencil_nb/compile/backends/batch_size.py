"""How many iterations to ask of a device that cannot be told to stop once it has begun."""

_SECONDS_PER_CALL, _LONGEST_CALL = 0.25, 2.0
_SECONDS_PER_ADDITION = 1e-10


class BatchSize:
    def __init__(self, work: int, overhead: float = 0.0) -> None:
        """An iteration's `work`, in additions, serves until one is timed. A call costs `overhead` seconds."""
        self._seconds_per_call = max(_SECONDS_PER_CALL, min(12 * overhead, _LONGEST_CALL))
        self._seconds_per_iteration = work * _SECONDS_PER_ADDITION

    def iterations(self, multiple: int = 1) -> int:
        return max(1, round(self._seconds_per_call / self._seconds_per_iteration / multiple)) * multiple

    def record(self, iterations: int, seconds: float) -> None:
        """A short call is mostly overhead, which only makes the next one shorter than it need be."""
        self._seconds_per_iteration = seconds / max(iterations, 1)
