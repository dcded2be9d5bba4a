"""What models take, where the price list is silent. A model that no row names is not restricted.

Rows name released models and their dated snapshots, never a whole family, whose next member may differ.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import get_args

from perdure.graph.explain import listed
from perdure.graph.values import Json
from perdure.llm.exchange import IMAGE_TOKENS, Effort

EFFORTS: tuple[str, ...] = get_args(Effort)
LEAST_BUDGET = 1024


@dataclass(frozen=True)
class Traits:
    max_output: int | None = None
    max_input: int | None = None
    """Where that is less than the published window, which then counts the longest reply too."""
    sampling: bool = True
    """Whether it takes `temperature` and `top_p`, at least while it does not reason."""
    stop: bool = True
    efforts: tuple[str, ...] = EFFORTS
    schemas: bool = True
    images: bool = True
    image_tokens: int = IMAGE_TOKENS
    thinking_budget: bool = False
    thinking_off: str = "disabled"
    binds_thinking: bool = False

    @property
    def parameters(self) -> list[str]:
        taken = {"temperature": self.sampling, "top_p": self.sampling, "stop": self.stop, "reasoning": self.efforts}
        return [name for name, takes in (taken | {"images": self.images}).items() if takes]


_THREE = ("low", "medium", "high")
_ALWAYS = EFFORTS[1:]
_ROWS = {
    r"openai/gpt-3\.5-turbo": Traits(4096, efforts=(), schemas=False, images=False),
    r"openai/gpt-4": Traits(8192, efforts=(), schemas=False, images=False),
    r"openai/(gpt-4-turbo|gpt-4o-2024-05-13)": Traits(4096, efforts=(), schemas=False),
    r"openai/gpt-4o": Traits(16_384, efforts=()),
    r"openai/gpt-4o-mini": Traits(16_384, efforts=(), image_tokens=48_200),
    r"openai/gpt-4\.1(-mini|-nano)?": Traits(32_768, efforts=()),
    r"openai/o1": Traits(100_000, sampling=False, efforts=_THREE),
    r"openai/o3-mini": Traits(100_000, sampling=False, efforts=_THREE, images=False),
    r"openai/(o3|o3-pro|o4-mini)": Traits(100_000, sampling=False, stop=False, efforts=_THREE),
    r"openai/gpt-5(-mini|-nano)?": Traits(128_000, 272_000, sampling=False, stop=False, efforts=("minimal", *_THREE)),
    r"openai/gpt-5\.1": Traits(128_000, 272_000, stop=False, efforts=("none", *_THREE)),
    r"openai/gpt-5\.(2|4-mini|4-nano)": Traits(128_000, 272_000, stop=False, efforts=("none", *_THREE, "xhigh")),
    r"openai/gpt-5\.[45]": Traits(128_000, stop=False, efforts=("none", *_THREE, "xhigh")),
    r"openai/gpt-5\.6-(sol|terra|luna)": Traits(128_000, efforts=("none", *_THREE, "xhigh", "max")),
    r"openai/(gpt-6\.3-astra|gpt-6-luna)": Traits(stop=False),
    r"anthropic/claude-3-(haiku|opus)": Traits(4096, efforts=("none",), schemas=False),
    r"anthropic/claude-3-5-(haiku|sonnet)": Traits(8192, efforts=("none",), schemas=False),
    r"anthropic/claude-(3-7-sonnet|sonnet-4(-0)?)": Traits(64_000, schemas=False, thinking_budget=True),
    r"anthropic/claude-opus-4(-0)?": Traits(32_000, schemas=False, thinking_budget=True),
    r"anthropic/claude-opus-4-1": Traits(32_000, thinking_budget=True),
    r"anthropic/claude-(haiku|sonnet|opus)-4-5": Traits(64_000, thinking_budget=True),
    r"anthropic/claude-(sonnet|opus)-4-6": Traits(128_000, efforts=("none", "minimal", *_THREE, "max")),
    r"anthropic/claude-(opus-4-[78]|opus-5|sonnet-5)": Traits(128_000, sampling=False),
    r"anthropic/claude-(fable|mythos)-5": Traits(128_000, sampling=False, efforts=_ALWAYS),
    r"anthropic/claude-((fable|mythos)-5-1|opus-5-5)": Traits(
        128_000, sampling=False, efforts=_ALWAYS, binds_thinking=True
    ),
    r"anthropic/claude-sonnet-5-5": Traits(128_000, sampling=False, thinking_off="between_tools", binds_thinking=True),
    r"anthropic/claude-haiku-5-5": Traits(128_000, sampling=False, binds_thinking=True),
    r"anthropic/claude-((fable|mythos)-5-2|(opus|sonnet)-5-6)": Traits(sampling=False, binds_thinking=True),
}
_SNAPSHOT = r"(-latest|-\d{4}|-\d{8}|-\d{4}-\d\d-\d\d)?"


@lru_cache(maxsize=4096)
def traits_of(model: str) -> Traits:
    return next((traits for names, traits in _ROWS.items() if re.fullmatch(names + _SNAPSHOT, model)), Traits())


def objection(model: str, name: str, value: Json, others: Mapping[str, Json]) -> tuple[str, str] | None:
    """Why the model would refuse a parameter, beside the `others` that are set, and what to do about it."""
    traits, claude, remove = traits_of(model), model.startswith("anthropic/"), f'Remove "{name}"'
    if name == "max_tokens":
        if traits.max_output and value > traits.max_output:
            return f"{model} writes at most {traits.max_output:,} tokens.", "Lower max_tokens, or leave it out."
    elif name not in traits.parameters:
        return f"{model} does not take {name}.", f"{remove}, or choose another model."
    elif name == "reasoning":
        if value not in traits.efforts:
            return f'{model} does not take the reasoning "{value}".', f"Use {listed(traits.efforts, 'or')}."
        if traits.thinking_budget and value != "none" and others.get("max_tokens", 4096) <= LEAST_BUDGET:
            return f"{model} needs over {LEAST_BUDGET:,} tokens to reason.", f"{remove}, or raise max_tokens."
    elif name == "stop":
        if others.get("api") == "responses" and not claude:
            return "The Responses API has no stop sequences.", f'{remove} or "api".'
    elif name in ("temperature", "top_p") and traits != Traits():
        if others.get("reasoning") not in (None, "none"):
            return f"{model} does not take {name} while it reasons.", f"{remove}, or set reasoning to none."
        if claude and value > 1:
            return f"{model} takes a {name} of at most 1.", "Lower it."
        if claude and name == "top_p" and others.get("temperature") is not None and traits.schemas:
            return f"{model} takes temperature or top_p, but not both.", f"{remove}."
    return None
