"""The process in which users' templates and schemas are evaluated. It is run as a script, reads one request at a
time from standard input, and dies if a request takes too much time or memory."""

import json
import resource
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 5
MAX_MEMORY = 1 << 30


class _Undefined(jinja2.StrictUndefined):
    __repr__ = jinja2.StrictUndefined._fail_with_undefined_error  # Or `{{ [typo] }}` would render.


class Templates(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(undefined=_Undefined, keep_trailing_newline=True, finalize=_printable, optimized=False)
        self.filters["tojson"] = _to_json
        for name in ("random", "lipsum"):  # A template is pure.
            self.filters.pop(name, None)
            self.globals.pop(name, None)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Data comes before methods, so that `order.items` is the order's items."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


def _printable(value: Any) -> Any:
    if callable(value) and not isinstance(value, jinja2.Undefined):
        raise jinja2.UndefinedError(f"{getattr(value, '__name__', 'that name')!r} is a method, not a value")
    return value


def _to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=lambda other: list(other))


@lru_cache(maxsize=256)
def _compiled(source: str) -> jinja2.Template:
    return _TEMPLATES.from_string(source)


def render(source: str, values: dict[str, Any]) -> str:
    return _compiled(source).render(values)


def misfit(schema: Any, value: Any) -> str | None:
    """Why a value does not match a JSON Schema. The empty registry keeps `$ref` from fetching anything."""
    import jsonschema
    import referencing

    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
    error = jsonschema.exceptions.best_match(validator.iter_errors(value))
    return error and f"{error.json_path}: {error.message[:300]}"


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for limit, most in ((resource.RLIMIT_AS, MAX_MEMORY), (resource.RLIMIT_FSIZE, 0), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # macOS cannot limit the address space.
            resource.setrlimit(limit, (most, most))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # CPU time, and fatal: a regular expression sees no handler.
        try:
            name, *arguments = json.loads(line)
            reply = json.dumps([True, (render if name == "render" else misfit)(*arguments)]).encode()
        except MemoryError:
            reply = json.dumps([False, f"it needs more than {MAX_MEMORY >> 30} GB of memory"]).encode()
        except Exception as error:
            reply = json.dumps([False, str(error)[:500] or type(error).__name__]).encode()
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(b"%d\n" % len(reply))
        sys.stdout.buffer.write(reply)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _TEMPLATES = Templates()
    _serve()
