from fastapi import APIRouter
from pydantic import Field

from perdure.api.common import App, Body, CredentialKeeper
from perdure.services.credentials import limits, stored

router = APIRouter(tags=["credentials"])


class Limits(Body):
    concurrency: int | None = Field(default=None, ge=1, le=10**6, description="Most attempts at once.")
    requests_per_minute: int | None = Field(default=None, ge=1, le=10**6, description="They are evenly spaced.")


@router.put("/credentials/{name}/limits")
async def limit_credential(
    name: str, body: Limits, caller: CredentialKeeper, app: App, scope: stored.Reach = "workspace"
) -> Limits:
    """Limit the steps that use a credential, across all runs and workers. The others wait their turn."""
    await limits.put(app.database, caller, name, scope, body.model_dump(exclude_none=True))
    return body
