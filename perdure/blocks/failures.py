"""How a block says that it failed. The class decides whether its step may be tried again."""

MAX_MESSAGE = 2000


class BlockError(Exception):
    """The step fails for good: trying again cannot help."""

    def __init__(self, message: str, *, code: str = "failed") -> None:
        super().__init__(message)
        self.message = message
        self.code = code


class TryAgain(BlockError):
    """Nothing happened, so any step may be retried. `after` is the least delay, in seconds."""

    def __init__(self, message: str, *, code: str = "failed", after: float | None = None) -> None:
        super().__init__(message, code=code)
        self.after = after


class Uncertain(TryAgain):
    """The effect may have happened. A `repeatable` step is retried; a `once` step waits for a person."""
