"""One line of the doctor's account."""

import enum
from dataclasses import dataclass


class Verdict(enum.Enum):
    FINE = "ok"
    ABSENT = "absent"
    """Something optional is not there."""
    FAULT = "FAULT"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    subject: str
    text: str
    command: str = ""
    """It mends a fault, or adds what is absent."""

    def __str__(self) -> str:
        head = f"{self.verdict.value:8}{self.subject:15}"
        label = "To mend it" if self.verdict is Verdict.FAULT else "To add it"
        lines = [*self.text.splitlines(), *([f"{label}: {self.command}"] if self.command else [])]
        return head + f"\n{' ' * len(head)}".join(lines)
