"""Buying credit through Stripe Checkout. Credit comes only with Stripe's signed word that a session is paid, and
is keyed by that session, so it counts once however many events tell of it."""

import asyncio
import importlib
import json
import logging
from contextlib import suppress
from typing import Any
from uuid import UUID

from perdure.blocks.secrets import Redactor
from perdure.errors import Invalid, PerdureError, Unavailable
from perdure.graph.values import digest
from perdure.services import audit
from perdure.services.access import Caller
from perdure.services.money import credits
from perdure.services.platform import Platform
from perdure.settings import Stripe
from perdure.store.tables import Workspace

LEAST, MOST = 50, 99_999_999
"""What Stripe takes in one payment, in US cents."""

_MARK = "perdure_workspace"
_PAID_EVENTS = ("checkout.session.completed", "checkout.session.async_payment_succeeded")
_log = logging.getLogger(__name__)


async def _sdk(platform: Platform) -> tuple[Any, Stripe]:
    if (settings := platform.settings.stripe) is None:
        raise Invalid(
            "Credit cannot be bought here: PERDURE_STRIPE_KEY is not set. Ask an operator.", code="not-set-up"
        )
    try:
        return await asyncio.to_thread(importlib.import_module, "stripe"), settings
    except ImportError:
        raise Unavailable('Stripe\'s SDK is missing on the server. Install Perdure with the extra "stripe".') from None


async def checkout(platform: Platform, caller: Caller, amount: int, back_to: str, key: str | None) -> str:
    """The address at which to pay."""
    stripe, settings = await _sdk(platform)
    price = {"currency": "usd", "unit_amount": amount, "product_data": {"name": f"{amount:,} Perdure credits"}}
    order = {
        "mode": "payment",
        "line_items": [{"quantity": 1, "price_data": price}],
        "metadata": {_MARK: str(caller.workspace)},
        "success_url": back_to,
        "cancel_url": back_to,
    }
    options = {"idempotency_key": digest([str(caller.workspace), key])} if key else {}

    def create() -> Any:
        client = stripe.StripeClient(
            settings.key,
            base_addresses={"api": settings.url} if settings.url else None,
            http_client=stripe.RequestsClient(timeout=20),
        )
        return client.v1.checkout.sessions.create(order, options)

    try:
        begun = await asyncio.to_thread(create)
    except stripe.StripeError as error:
        _log.warning("Stripe refused a checkout: %s", Redactor(settings.key)(str(error)))
        raise PerdureError("Stripe did not begin a checkout. The server's log says why.", code="stripe") from None
    async with platform.database.transaction() as session:
        audit.record(session, caller, "credits.checkout-begun", begun.id, credits=amount)
    return str(begun.url)


async def receive(platform: Platform, body: bytes, signature: str, address: str | None) -> None:
    """An event about anything else is accepted and ignored, since one Stripe account may serve other products."""
    stripe, settings = await _sdk(platform)
    try:
        stripe.WebhookSignature.verify_header(
            body, signature, settings.webhook_secret, stripe.Webhook.DEFAULT_TOLERANCE
        )
    except (stripe.SignatureVerificationError, UnicodeError):
        raise PerdureError("The signature is wrong, or over five minutes old.", code="bad-signature") from None
    workspace = None
    with suppress(ValueError, LookupError, TypeError):
        event = json.loads(body)
        paid = event["data"]["object"]
        if event["type"] in _PAID_EVENTS and paid["payment_status"] == "paid":
            workspace = UUID(paid["metadata"][_MARK])
    async with platform.database.transaction() as session:
        if workspace is None or await session.get(Workspace, workspace) is None:
            return
    if paid["currency"] != "usd" or not 0 < paid["amount_subtotal"] <= MOST:
        raise Invalid(f"The session {paid['id']} is not for an amount in US dollars, so nothing was granted.")
    by = audit.on_behalf(workspace, "stripe", address)
    await credits.grant(platform, by, paid["amount_subtotal"], f"stripe/{paid['id']}", f"Stripe {paid['id']}")
