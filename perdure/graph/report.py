"""Collects a document's problems, so that all of them are told at once."""

from perdure.errors import Problem
from perdure.graph.paths import Path, show
from perdure.graph.reading import Document

MAX_PROBLEMS = 200
_WARNINGS = {
    "unaligned-join",
    "wired-template",
    "triggers-inactive",
    "unknown-name",
    "after-any-decision",
    "not-a-template",
}


class Report:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._problems = list(document.problems[:MAX_PROBLEMS])
        self.failed = bool(self._problems)
        self.damaged: set[Path] = set()
        """Parts that were malformed and left out. What would follow from their absence is not reported."""

    def add(self, path: Path, code: str, message: str, hint: str) -> None:
        warning = code in _WARNINGS
        if len(self._problems) < MAX_PROBLEMS or not (warning or self.failed):
            line = self._document.line(path)
            self._problems.append(Problem(code, show(path), message, hint, line, "warning" if warning else "error"))
        self.failed |= not warning

    @property
    def full(self) -> bool:
        return self.failed and len(self._problems) >= MAX_PROBLEMS

    @property
    def problems(self) -> list[Problem]:
        return sorted(self._problems, key=lambda problem: problem.line or 0)
