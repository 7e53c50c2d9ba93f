"""What verification's reports have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from focus_runtime import MismatchError
from focus_runtime.summaries import table


@dataclass(frozen=True, kw_only=True)
class Verdict(ABC):
    failures: list[str]
    passed: bool

    @abstractmethod
    def rows(self) -> dict[str, object]: ...

    def __str__(self) -> str:
        verdict = f"FAILED: {', '.join(self.failures)}" if self.failures else "passed"
        return table(self.rows() | {"verdict": verdict})

    def require_pass(self) -> None:
        if self.failures:
            raise MismatchError(f"The engine does not match its source model.\n{self}")
