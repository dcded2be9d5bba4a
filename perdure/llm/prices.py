"""What tokens cost, in credits, and how many fit. A workspace's own figures come first, then the published ones.

The first call loads the price list, so call these in a thread.
"""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING

from perdure.llm.catalogue import traits_of
from perdure.llm.exchange import IMAGE_TOKENS, Request, Usage
from perdure.llm.providers import PROVIDERS, provider_of

if TYPE_CHECKING:
    from genai_prices import types

CREDITS_PER_DOLLAR = 100


@dataclass(frozen=True)
class Price:
    """US dollars per million tokens, and the limits that an owner set beside them."""

    input: Decimal
    output: Decimal
    cache_read: Decimal | None = None
    cache_write: Decimal | None = None
    context_window: int | None = None
    max_output: int | None = None


@dataclass(frozen=True)
class Limits:
    """In tokens; None if unknown."""

    context_window: int | None
    max_output: int | None


@lru_cache(maxsize=4096)
def published(model: str) -> "tuple[types.Provider, types.ModelInfo] | None":
    if (provider := provider_of(model)) is None or provider.price_list is None:
        return None
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(model.partition("/")[2], None, provider.price_list, None)
    except LookupError:
        return None


def published_models() -> list[str]:
    from genai_prices.data_snapshot import get_snapshot

    ours = {provider.price_list: name for name, provider in PROVIDERS.items()}
    lists = [found for found in get_snapshot().providers if found.id in ours]
    current = [(found, model) for found in lists for model in found.models if not model.deprecated]
    return [f"{ours[found.id]}/{model.id}" for found, model in current if model.is_match(model.id)]


def listed_price(model: str) -> Price | None:
    """For showing: today's price of a short context."""
    if model.startswith("ollama/"):
        return Price(Decimal(0), Decimal(0))
    if (found := published(model)) is None:
        return None
    today = found[1].get_prices(datetime.now(UTC))
    tiered = [getattr(today, f"{part}_mtok", None) for part in ("input", "output", "cache_read", "cache_write")]
    read, written, cache_read, cache_write = (getattr(price, "base", price) for price in tiered)
    return Price(read or Decimal(0), written or Decimal(0), cache_read, cache_write)


def limits(model: str, own: Price | None) -> Limits:
    traits, found = traits_of(model), published(model)
    window = (own and own.context_window) or traits.max_input or (found[1].context_window if found else None)
    return Limits(window, (own and own.max_output) or traits.max_output)


def cost(model: str, usage: Usage, own: Price | None) -> Decimal | None:
    """None if the model has no known price."""
    if own:
        dollars = usage.input_tokens * own.input + usage.output_tokens * own.output
        for tokens, price in ((usage.cached_tokens, own.cache_read), (usage.cache_write_tokens, own.cache_write)):
            dollars += 0 if price is None else tokens * (price - own.input)
        return dollars / 10**6 * CREDITS_PER_DOLLAR
    if model.startswith("ollama/"):
        return Decimal(0)
    if (found := published(model)) is None:
        return None
    import genai_prices

    tokens_used = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens or None,
        cache_write_tokens=usage.cache_write_tokens or None,
        output_image_tokens=usage.image_tokens or None,
    )
    return found[1].calc_price(tokens_used, found[0]).total_price * CREDITS_PER_DOLLAR


def most_cost(request: Request, own: Price | None) -> Decimal | None:
    """Prices only rise with length, so the bound on the tokens also covers the dearer tiers of long contexts."""
    model, most = request.model, request.most_usage()
    if extra := traits_of(model).image_tokens - IMAGE_TOKENS:
        most = replace(most, input_tokens=most.input_tokens + extra * sum(len(m.images) for m in request.messages))
    cases = [most]
    if request.cache or not model.startswith("anthropic/"):  # The others cache unasked.
        cases.append(replace(most, cache_write_tokens=most.input_tokens))
    if own:
        cases.append(replace(most, cached_tokens=most.input_tokens))
    return max((found for case in cases if (found := cost(model, case, own)) is not None), default=None)
