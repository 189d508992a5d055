"""Cases, and what becomes of them. This needs no PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class Check(NamedTuple):
    """One result against its reference."""

    name: str
    error: float
    bound: float
    where: str = ""  # which elements are wrong, if that is known

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


class Case(NamedTuple):
    name: str
    run: Callable[[], list[Check]]


class CaseResult(NamedTuple):
    name: str
    checks: list[Check]
    exception: str = ""

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)


@dataclass
class Outcome:
    """What one child process got done."""

    planned: list[str] = field(default_factory=list)
    results: list[CaseResult] = field(default_factory=list)
    accident: str = ""  # why the process did not end well
    output: str = ""

    @property
    def unfinished(self) -> list[str]:
        return self.planned[len(self.results) :]

    @property
    def passed(self) -> bool:
        complete = bool(self.planned) and not self.unfinished and not self.accident
        return complete and all(result.passed for result in self.results)
