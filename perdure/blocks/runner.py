"""Runs one attempt of a block: inputs are checked before it starts, and each yield as it comes.

Whatever goes wrong leaves as a BlockError that names the pin at fault and holds no secret.
"""

import asyncio
import logging
import traceback
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from typing import Annotated, Any

import httpx2
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, PydanticSerializationError, to_json, to_jsonable_python

from perdure.blocks import catalog
from perdure.blocks.block import Block, Effect
from perdure.blocks.context import Context, Meter, World, WorldError
from perdure.blocks.failures import MAX_MESSAGE, BlockError, TryAgain, Uncertain
from perdure.blocks.network import failure_of
from perdure.blocks.providers import Credential, as_credits
from perdure.blocks.secrets import Redactor, secrets_of
from perdure.blocks.spec import spec_of
from perdure.blocks.waits import CallAgain
from perdure.graph.explain import findings, suggest
from perdure.graph.paths import show
from perdure.graph.values import Json, flaw

MAX_YIELDS = 2_000_000

Yields = list[tuple[str, Json]]

_log = logging.getLogger(__name__)


async def fill_templates(block: type[Block], inputs: dict[str, Json], wired: Set[str], world: World) -> dict[str, Json]:
    """The inputs with `values` filled into the templates. Wired text is data, and stays as it is."""
    values = inputs.get("values", {})
    filled = dict(inputs)
    for pin in sorted(spec_of(block).templates - wired) if isinstance(values, dict) else ():
        if isinstance(inputs.get(pin), str):
            filled[pin] = await world.confined.render(pin, inputs[pin], values)
    return filled


def check_inputs(block: type[Block], inputs: Json) -> Any:
    """Values are shared between steps. A plugin gets a copy; the built-in blocks, which change none, are spared it."""
    if block.__module__.startswith(catalog.__name__):
        with suppress(ValidationError):
            return block.Input.model_validate(inputs, strict=True)
    try:
        return block.Input.model_validate_json(to_json(inputs), strict=True)
    except ValidationError as error:
        raise BlockError(_explained("input", error.errors(), inputs), code="invalid-input") from None


def check_output(block: type[Block], pin: str, value: Any, redact: Redactor | None = None) -> Json:
    """The value as it may be recorded."""
    redact = redact or Redactor()
    if (adapter := _pins(block.Output).get(pin)) is None:
        hint = suggest(pin, _pins(block.Output), "Its outputs are")
        raise BlockError(f'{block.id} has no output "{pin}". {hint}', code="invalid-output")
    try:
        plain = value if flaw(value) is None else to_jsonable_python(value)
        if reason := plain is not value and flaw(plain):
            raise BlockError(f'The output "{pin}" {reason}.', code="invalid-output")
        if adapter is not _ANYTHING:
            adapter.validate_json(to_json({pin: plain}), strict=True)
    except ValidationError as error:
        # A message shows only the start of a value, and the start of a secret would no longer be recognised.
        details: list[Any] = [found | {"input": redact(found["input"])} for found in error.errors()]
        raise BlockError(_explained("output", details, {pin: redact(plain)}), code="invalid-output") from None
    except (PydanticSerializationError, ValueError) as error:
        raise BlockError(f'The output "{pin}" is not JSON: {error}.', code="invalid-output") from None
    return redact(plain)


class Attempt:
    def __init__(self, block: type[Block], inputs: dict[str, Json], ctx: Context) -> None:
        self.block, self.ctx = block, ctx
        self._redact = Redactor()
        self.effect: Effect = block.effect
        with self._blamed():
            self.args = check_inputs(block, inputs)
            self._instance = block()
            self.effect = "pure" if block.effect == "pure" else self._instance.effect_of(self.args)
            self.provider = ctx._provider = block.provider_of(inputs)
        ctx._traffic.fresh = self.effect == "once"

    def sign_in(self, credential: Credential) -> None:
        self.ctx.credential, self._redact = credential, Redactor(*secrets_of(credential))

    def shapes(self) -> dict[str, Json]:
        """JSON Schemas of the outputs whose shape follows from the inputs."""
        with self._blamed():
            return dict(self._instance.sample(self.args)) if hasattr(self._instance, "sample") else {}

    @property
    def redactor(self) -> Redactor:
        return self._redact

    async def most_cost(self) -> Decimal | None:
        with self._blamed():
            most = await self._instance.most_cost(self.args, self.ctx)
            return None if most is None else as_credits(most)

    @property
    def meter(self) -> Meter:
        return self.ctx._meter

    @property
    def wrote(self) -> bool:
        """Whether a request that may change something went out through `ctx.http`, and was not refused."""
        return self.ctx._traffic.changes > 0

    @property
    def may_have_acted(self) -> bool:
        """Whether an attempt that was stopped midway may have had its effect. Only `ctx.http` can tell that not."""
        return "http" not in vars(self.ctx) or self.wrote

    async def run(self, timeout: float) -> Yields:
        """Raises a BlockError or a Suspension."""
        with self._blamed():
            try:
                async with asyncio.timeout(timeout) as limit:
                    self.ctx._limit = limit
                    return await self._yields()
            except CallAgain as again:
                if reason := flaw(again.memo):
                    raise BlockError(f"The memo {reason}.", code="invalid-output") from None
                raise CallAgain(again.seconds, self._redact(again.memo)) from None
            except TimeoutError:
                if not limit.expired():
                    raise
                raise (Uncertain if self.effect != "once" or self.may_have_acted else TryAgain)(
                    f"The step did not finish within its timeout of {timeout:g}s.", code="timeout"
                ) from None

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Whatever the block's own code raises is its step's failure, and never the platform's."""
        try:
            yield
        except WorldError:
            raise
        except Exception as error:
            raise self._safe(self._sorted(error)) from None

    async def _yields(self) -> Yields:
        streams, seen = spec_of(self.block).streams, set()
        yields: Yields = []
        async for pin, value in self._instance.run(self.args, self.ctx):
            if pin in seen and pin not in streams:
                raise BlockError(f'The output "{pin}" was yielded twice, but is no Stream.', code="invalid-output")
            seen.add(pin)
            check = partial(check_output, self.block, pin, value, self._redact)
            yields.append((pin, await asyncio.to_thread(check) if _looks_bulky(value) else check()))
            if len(yields) > MAX_YIELDS:
                raise BlockError(f"The step yields more than {MAX_YIELDS:,} values.", code="too-large")
            if len(yields) % 500 == 0:
                await asyncio.sleep(0)
        return yields

    def _sorted(self, error: Exception) -> BlockError:
        if isinstance(error, BlockError):
            return error
        if isinstance(error, httpx2.HTTPError):
            return failure_of(error)
        _log.error("%s raised:\n%s", self.block.id, self._redact("".join(traceback.format_exception(error))))
        return Uncertain(f"{self.block.id} raised {type(error).__name__}: {error}", code="block-error")

    def _safe(self, failure: BlockError) -> BlockError:
        """The failure as it may be recorded, and as it must be treated."""
        message = self._redact(failure.message).encode(errors="replace").decode()
        message = message if len(message) <= MAX_MESSAGE else message[:MAX_MESSAGE] + "…"
        if self.effect == "once" and self.wrote:  # Whatever failed afterwards, something went out.
            return Uncertain(message, code=failure.code)
        if isinstance(failure, TryAgain):
            return type(failure)(message, code=failure.code, after=failure.after)
        return BlockError(message, code=failure.code)


def _looks_bulky(value: Any) -> bool:
    """By its first part at each level, which takes no time."""
    parts = 1
    for _ in range(4):
        if not (isinstance(value, list | dict) and value):
            break
        parts, value = parts * len(value), next(iter(value.values() if isinstance(value, dict) else value))
    return parts * (1 + len(value) // 100 if isinstance(value, str) else 1) > 20_000


def _explained(side: str, details: list[ErrorDetails], data: Json) -> str:
    return " ".join(
        f'The {side} "{show(found.path)}"' + (" has no value." if found.code == "missing-key" else f": {found.message}")
        if found.path
        else f"{found.message} {found.hint}"
        for found in list(findings(details, data))[:5]
    )


_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)
_checks: dict[type[BaseModel], dict[str, TypeAdapter[Any]]] = {}


def _pins(outputs: type[BaseModel]) -> dict[str, TypeAdapter[Any]]:
    """For each pin, what checks `{pin: value}`, so that a finding's path starts with the pin."""
    if outputs not in _checks:
        outputs.model_rebuild()
        _checks[outputs] = {field.alias or name: _check(field) for name, field in outputs.model_fields.items()}
    return _checks[outputs]


def _check(field: Any) -> TypeAdapter[Any]:
    kind: Any = Annotated[field.annotation, None, *field.metadata]
    return _ANYTHING if field.annotation is Any else TypeAdapter(dict[str, kind])
