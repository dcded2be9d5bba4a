"""What tokens cost, in credits. A workspace's own price comes first, then the published one."""

from dataclasses import dataclass
from decimal import Decimal

from perdure.llm.exchange import Usage
from perdure.llm.providers import provider_of

CREDITS_PER_DOLLAR = 100


@dataclass(frozen=True)
class Price:
    """US dollars per million tokens."""

    input: Decimal
    output: Decimal


def cost(model: str, usage: Usage, own_price: Price | None) -> Decimal | None:
    """None if the model has no known price. The first call loads the price list, so call it in a thread."""
    if own_price:
        return (
            (usage.input_tokens * own_price.input + usage.output_tokens * own_price.output) / 10**6 * CREDITS_PER_DOLLAR
        )
    if model.startswith("ollama/"):
        return Decimal(0)
    if (provider := provider_of(model)) is None or provider.price_list is None:
        return None
    import genai_prices

    tokens = genai_prices.Usage(
        input_tokens=usage.input_tokens, output_tokens=usage.output_tokens, cache_read_tokens=usage.cached_tokens
    )
    try:
        price = genai_prices.calc_price(tokens, model.partition("/")[2], provider_id=provider.price_list)
    except LookupError:
        return None
    return price.total_price * CREDITS_PER_DOLLAR
