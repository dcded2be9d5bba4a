"""Errors meant for users: each has a stable code, and a message that names the cause and the fix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Problem:
    """One thing wrong with a document, and where."""

    code: str
    path: str
    message: str
    hint: str = ""
    line: int | None = None
    severity: Literal["error", "warning"] = "error"


class PerdureError(Exception):
    """Shown to the user as it is, never as a traceback. `status` is the API's reply."""

    status = 400
    code = "error"

    def __init__(self, message: str, *, code: str | None = None, problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.problems = list(problems)


class Invalid(PerdureError):
    status = 422
    code = "invalid"


class Unauthorized(PerdureError):
    status = 401
    code = "unauthorized"


class NoCredit(PerdureError):
    status = 402
    code = "no-credit"


class Forbidden(PerdureError):
    status = 403
    code = "forbidden"


class NotFound(PerdureError):
    status = 404
    code = "not-found"

    def __init__(self, kind: str, name: object) -> None:
        super().__init__(f'There is no {kind} "{name}".')


class Conflict(PerdureError):
    status = 409
    code = "conflict"


class TooMany(PerdureError):
    status = 429

    def __init__(self, message: str, *, code: str = "rate-limited", after: float = 1) -> None:
        super().__init__(message, code=code)
        self.after = after


class Unavailable(PerdureError):
    """A service is down or could not be started; trying again later may work."""

    status = 503
    code = "unavailable"
