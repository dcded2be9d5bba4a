"""What both ways of running code are given, what they give back, and how they word a failure."""

from dataclasses import dataclass, field
from keyword import iskeyword
from typing import Literal, TypeAlias

from perdure.blocks.failures import BlockError
from perdure.graph.values import Json

MAX_CODE = 100_000
MAX_PRINTED_BYTES = 1_000_000
MAX_RESULT_BYTES = 16_000_000

Limit: TypeAlias = Literal["time", "memory", "printed", "result"]


@dataclass(frozen=True)
class Program:
    code: str
    values: dict[str, Json]
    seconds: float
    memory_mb: int

    @property
    def variables(self) -> dict[str, Json]:
        """`values` itself is one too, for the names that no variable can have."""
        named = {name: value for name, value in self.values.items() if name.isidentifier() and not iskeyword(name)}
        return {"values": self.values} | named

    def over(self, limit: Limit, line: int | None = None) -> BlockError:
        code, what = {
            "time": ("time-limit", f'The code ran for more than {self.seconds:g}s. "max_seconds" sets that limit.'),
            "memory": ("memory-limit", f'The code needs more than {self.memory_mb} MB. "max_memory_mb" sets that.'),
            "printed": ("too-large", f"The code printed more than {MAX_PRINTED_BYTES // 10**6} MB."),
            "result": ("too-large", f"The result is larger than {MAX_RESULT_BYTES // 10**6} MB."),
        }[limit]
        return BlockError(self._at(line) + what, code=code)

    def failed(self, reason: str, line: int | None, printed: str, hint: str = "") -> BlockError:
        said = printed.strip()
        parts = [self._at(line) + reason[:700], hint, said and f"It printed: {'…' * (len(said) > 800)}{said[-800:]}"]
        return BlockError("\n".join(filter(None, parts)), code="code-error")

    def _at(self, line: int | None) -> str:
        if not line:
            return ""
        source = "".join(self.code.split("\n")[line - 1 : line]).strip()
        return f"Line {line}, `{source[:100]}`: " if source else f"Line {line}: "


@dataclass(frozen=True)
class Ending:
    result: Json
    printed: str
    files: dict[str, bytes] = field(default_factory=dict)


def not_json(reason: str) -> BlockError:
    hint = "Give only text, numbers, True, False, None, lists and dicts."
    return BlockError(f"The result is not JSON: {reason}. {hint}", code="invalid-output")
