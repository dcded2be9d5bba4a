"""The class that every block derives from. Its docstring and fields are its palette entry, form and reference."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field

from perdure.blocks.context import Context
from perdure.blocks.providers import Provider, Rates, as_credits
from perdure.graph.plan import ERROR, INPUTS
from perdure.graph.values import Json

Effect: TypeAlias = Literal["pure", "repeatable", "once"]
Outputs: TypeAlias = AsyncIterator[tuple[str, Any]]

NOT_FOR_MODELS = "x-not-for-models"
"""In a pin's schema: an agent's model is not offered this input, or not shown this output."""


class Mark(Enum):
    STREAM = "stream"
    BRANCH = "branch"
    TEMPLATE = "template"


_T = TypeVar("_T")
Stream: TypeAlias = Annotated[_T, Mark.STREAM]
"""An output that may be yielded any number of times in one step."""
Branch: TypeAlias = Annotated[_T, Mark.BRANCH]
"""An output that a successful step may leave out."""
Template: TypeAlias = Annotated[str, Mark.TEMPLATE, Field(json_schema_extra={"format": "template"})]
"""Text that, when written under `with`, arrives with the block's `values` filled in."""


class BlockInput(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class BlockOutput(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Block:
    """`class SearchWeb(Block, id="web.search", provider=websearch, effect="repeatable")`

    `effect` says what may happen after a crash. A `pure` block is deterministic, quick and touches nothing. A
    `repeatable` one is run again with the same `ctx.idempotency_key`. A `once` block never is, unless a person
    says so; it is the default because it is the safe guess.
    """

    id: ClassVar[str]
    effect: ClassVar[Effect]
    category: ClassVar[str]
    provider: ClassVar[Provider | None]
    cost: ClassVar[Decimal]
    rates: ClassVar[Rates]
    sensitive: ClassVar[bool]
    Input: ClassVar[type[Any]] = BlockInput
    Output: ClassVar[type[Any]] = BlockOutput

    def __init_subclass__(
        cls,
        *,
        id: str | None = None,
        effect: Effect = "once",
        provider: Provider | None = None,
        cost: float | Decimal | None = None,
        category: str | None = None,
        sensitive: bool = False,
    ) -> None:
        if id is None:  # A base that several blocks share.
            return
        cls.id, cls.effect, cls.provider, cls.sensitive = id, effect, provider, sensitive
        cls.category = category or id.partition(".")[0]
        cls.rates = Rates(as_credits(cost)) if cost is not None else provider.rates if provider else Rates()
        cls.cost = cls.rates.run
        if fault := _fault(cls):
            raise TypeError(f"Block {cls.__qualname__}: {fault}.")

    def run(self, args: Any, ctx: Context) -> Outputs:
        """An async generator of (pin, value). The values reach the graph only if it runs to its end."""
        raise TypeError(f"Block {type(self).__qualname__} has no run method.")

    def effect_of(self, args: Any) -> Effect:
        """Override where the inputs decide between `repeatable` and `once`."""
        return self.effect

    async def most_cost(self, args: Any, ctx: Context) -> Decimal | None:
        """The credits to hold before the step runs; None if there is no telling."""
        return self.cost

    @classmethod
    def provider_of(cls, inputs: Mapping[str, Json]) -> Provider | None:
        """Override where the inputs choose the service. Before a run, only the constants are known."""
        return cls.provider

    @classmethod
    def _is_risky(cls) -> bool:
        """Whether a step of it that a model has chosen should wait for a person."""
        return cls.sensitive or cls.effect == "once" or cls.effect_of is not Block.effect_of

    @classmethod
    def fallbacks(cls, inputs: Mapping[str, Json]) -> Sequence[dict[str, Json]]:
        """Changes to the inputs. When the step would fail for good, it is tried afresh with each in turn."""
        return ()

    @classmethod
    def providers(cls) -> Sequence[Provider]:
        """All that `provider_of` can give."""
        return [cls.provider] if cls.provider else []


def marked(model: type[BaseModel], mark: Mark) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items() if mark in field.metadata)


def _fault(block: type[Block]) -> str | None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*(\.[a-z0-9_]+)+", block.id):
        return 'its id must look like "subject.action"'
    if block.effect not in get_args(Effect):
        return 'its effect must be "pure", "repeatable" or "once"'
    if not (issubclass(block.Input, BlockInput) and issubclass(block.Output, BlockOutput)):
        return "Input must derive from BlockInput, and Output from BlockOutput"
    if reserved := {ERROR, INPUTS} & block.Output.model_fields.keys():
        return f'the output name "{min(reserved)}" is reserved'
    if block.effect == "pure" and (block.provider or block.cost):
        return "a pure block can have neither a provider nor a cost"
    if block.run is Block.run:
        return "it needs a run method"
    return None
