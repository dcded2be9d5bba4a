"""The graph document. YAML, JSON and the API all produce this one model; short forms are spelled out on the way in."""

import re
import unicodedata
from collections.abc import Callable
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from perdure.graph.durations import Duration, PositiveDuration
from perdure.graph.explain import mistake
from perdure.graph.values import Json, shown

FORMAT = 1
MAX_CREDITS = 10**12
MAX_CONCURRENCY = 1000

InputType: TypeAlias = Literal["string", "number", "integer", "boolean", "list", "object", "file", "any"]


def _slug(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    if not re.fullmatch(r"\w[\w. -]{0,99}", name) or name.endswith(" "):
        hint = 'Use up to 100 letters, digits, spaces, ".", "_" and "-", starting with a letter or digit.'
        raise mistake(f"{shown(name)} cannot be a name.", hint)
    return name


def _user_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.@+-]{0,199}", name):
        raise mistake(f"{shown(name)} cannot be a user's name.", "Use a word without spaces, or an e-mail address.")
    return name


def _short_form(key: str) -> Callable[[Json], Json]:
    return lambda value: value if isinstance(value, dict) else {key: value}


def _one_or_many(value: Json) -> Json:
    return value if isinstance(value, list) else [value]


def _switch(value: Json) -> Json:
    return ({} if value else None) if isinstance(value, bool) else value


def _known_format(value: int) -> int:
    if value != FORMAT:
        raise mistake(f"This version of Perdure cannot read format {value}.", f"Use format: {FORMAT}, or upgrade.")
    return value


Name = Annotated[str, AfterValidator(_slug)]
UserName = Annotated[str, AfterValidator(_user_name)]
Credits = Annotated[float, Field(ge=0, le=MAX_CREDITS, allow_inf_nan=False)]
_Empty = BeforeValidator(lambda value: {} if value is None else value)


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Input(Part):
    type: InputType = "any"
    default: Json = None
    description: str = ""

    @property
    def required(self) -> bool:
        return "default" not in self.model_fields_set


class Wire(Part):
    source: Annotated[list[str], Field(min_length=1), BeforeValidator(_one_or_many)]
    static: bool | None = None
    optional: bool = False
    collect: bool = False
    missing: Literal["fail", "skip"] = "fail"


AnyInput = Annotated[Input, BeforeValidator(_short_form("type"))]
AnyWire = Annotated[Wire, BeforeValidator(_short_form("source"))]


class Retry(Part):
    attempts: int = Field(default=3, ge=1, le=10_000)
    delay: PositiveDuration = "1s"
    backoff: float = Field(default=2, ge=1, le=100)
    max_delay: PositiveDuration | None = None


class Approval(Part):
    """The terms on which a person is asked."""

    title: str = Field(default="", max_length=1000, description="The question that the person sees.")
    editable: bool = Field(default=False, description="Whether the person may change the data before approving.")
    approvers: list[UserName] = Field(
        default=[], max_length=100, description="The users who may decide. If empty, any user of the workspace."
    )
    required: int = Field(default=1, ge=1, le=100, description="How many different users must approve.")
    timeout: Duration | None = Field(default=None, description="How long to wait. If unset, without end.")
    remind: PositiveDuration | None = Field(default=None, description="Log a reminder this often while waiting.")

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if 0 < len(set(self.approvers)) < self.required:
            raise mistake(f"{self.required} approvals are required, but fewer approvers are named.", "Name more.")
        return self


class Action(Part):
    """A block with its inputs: what a node does, or what undoes it."""

    block: str
    with_: Annotated[dict[str, Json], _Empty] = Field(default={}, alias="with")
    from_: Annotated[dict[str, AnyWire], _Empty] = Field(default={}, alias="from")
    credential: Name | None = None
    retry: Retry = Retry()
    timeout: PositiveDuration | None = None


class Node(Action):
    description: str = ""
    after: Annotated[list[AnyWire], BeforeValidator(_one_or_many)] = []
    concurrency: int | None = Field(default=None, ge=1, le=MAX_CONCURRENCY)
    approval: Annotated[Approval | None, BeforeValidator(_switch)] = None
    undo: Action | None = None
    tools: list[str] = []
    parameters: dict[str, AnyInput] | None = None
    reserve: Credits = 0
    sample: dict[str, Json] | None = None


class Body(Part):
    """What a graph and its sub-graphs have in common."""

    description: str = ""
    inputs: Annotated[dict[str, AnyInput], _Empty] = {}
    nodes: dict[str, Node]
    outputs: Annotated[dict[str, AnyWire], _Empty] = {}


class Settings(Part):
    on_error: Literal["fail", "continue"] = "fail"
    budget: Credits | None = None
    on_budget: Literal["wait", "fail"] = "wait"
    max_steps: int = Field(default=10_000, ge=1, le=100_000_000)
    timeout: PositiveDuration | None = None
    wait_for_review: bool = True
    wait_for_sensitive: bool = False


class Graph(Body):
    format: Annotated[int, AfterValidator(_known_format)]
    name: Name
    graphs: Annotated[dict[str, Body], _Empty] = {}
    settings: Annotated[Settings, _Empty] = Settings()
    triggers: list[Json] | dict[str, Json] = []
    layout: Annotated[dict[str, Json], _Empty] = {}
