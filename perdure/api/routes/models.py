import asyncio
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from perdure.api.common import App, Listing, Viewer
from perdure.llm.catalogue import traits_of
from perdure.llm.prices import Price, limits, listed_price, published_models
from perdure.llm.providers import provider_of
from perdure.services.money import prices

router = APIRouter(tags=["blocks"])


class ModelView(BaseModel):
    """Null is unknown. Prices are US dollars per million tokens, for a short context."""

    model: str
    context_window: int | None
    max_output: int | None
    input: float | None
    output: float | None
    cache_read: float | None
    cache_write: float | None
    own_price: bool = Field(description="Whether the price was set here, in place of the published one.")
    parameters: list[str] = Field(description="The optional inputs that are not known to be refused.")
    reasoning: list[str] = Field(description="The values that `reasoning` may have.")


@router.get("/models")
async def list_models(
    caller: Viewer,
    app: App,
    search: Annotated[str, Query(max_length=300, description="A part of a name, or any `provider/name`.")] = "",
) -> Listing[ModelView]:
    """List the models that have a price, with their limits. Any other can be used too."""
    own = await prices.of_models(app.database, caller.workspace)
    return Listing(items=await asyncio.to_thread(_views, search, own))


def _views(search: str, own: dict[str, Price]) -> list[ModelView]:
    names = sorted(name for name in {*own, *published_models()} if search.lower() in name.lower())
    return [_view(name, own.get(name)) for name in names or ([search] if provider_of(search) else [])]


def _view(model: str, own: Price | None) -> ModelView:
    price, traits = own or listed_price(model), traits_of(model)
    return ModelView(
        model=model,
        **vars(limits(model, own)),
        **{part: getattr(price, part, None) for part in ("input", "output", "cache_read", "cache_write")},
        own_price=own is not None,
        parameters=traits.parameters,
        reasoning=list(traits.efforts),
    )
