"""Routes for other services. They take no key, and so each checks a signature."""

from typing import Annotated

from fastapi import APIRouter, Header, Request

from perdure.api.common import App, body_within
from perdure.api.gate import address_of
from perdure.services.money import topups

router = APIRouter()


@router.post("/hooks/stripe")
async def hear_from_stripe(
    request: Request, app: App, stripe_signature: Annotated[str, Header()] = ""
) -> dict[str, bool]:
    await topups.receive(app, await body_within(request, 1_000_000), stripe_signature, address_of(request))
    return {"received": True}
