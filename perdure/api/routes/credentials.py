import re
from datetime import datetime
from typing import Annotated, Any

import httpx2
from fastapi import APIRouter
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from perdure.api.common import App, Body, Listing, Owner, Pages, Viewer
from perdure.blocks.catalog.http import web_url
from perdure.blocks.providers import Credential
from perdure.graph.explain import mistake
from perdure.graph.model import Name
from perdure.graph.values import shown
from perdure.services import credentials

router = APIRouter(tags=["credentials"])


def _secret(key: Any) -> str:
    """The message must not repeat the value."""
    if not isinstance(key, str) or not re.fullmatch(r"[\x20-\x7e]{0,20000}", key.strip()):
        raise mistake("The key must be one line of printable ASCII text.", "Copy it again, without anything around it.")
    return key.strip()


def _base_url(text: str) -> str:
    url = httpx2.URL(web_url(text))
    if url.userinfo or url.query:
        raise mistake("A base URL cannot hold a user, a password or a query.", "Give the secret as api_key.")
    return text


def _host(text: str) -> str:
    if not re.fullmatch(r"((\*\.)?[\w-]+(\.[\w-]+)*\.?|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?", text, re.ASCII):
        raise mistake(f"{shown(text)} is not a host.", "Write api.example.com, *.example.com or example.com:8443.")
    return text.lower()


class NewCredential(Body):
    provider: Name
    api_key: Annotated[str, BeforeValidator(_secret), Field(json_schema_extra={"writeOnly": True})] = ""
    base_url: Annotated[str, AfterValidator(_base_url)] | None = Field(
        default=None, description="Where a model provider is reached. It may be a private address."
    )
    hosts: list[Annotated[str, AfterValidator(_host)]] = Field(
        default=[], max_length=100, description="For the provider `http`: the only hosts that the key is sent to."
    )


class CredentialView(BaseModel):
    name: str
    provider: str
    base_url: str | None
    hosts: list[str]
    updated_at: datetime


@router.put("/credentials/{name}")
async def put_credential(name: Name, body: NewCredential, caller: Owner, app: App) -> CredentialView:
    """Store or replace a credential. Its secret goes to Vault, and no route gives it back."""
    given = Credential(name, body.provider, body.api_key, body.base_url, tuple(body.hosts))
    return CredentialView(**(await credentials.put(app, caller.workspace, given)).model_dump())


@router.get("/credentials")
async def list_credentials(caller: Viewer, app: App, paging: Pages) -> Listing[CredentialView]:
    page = await credentials.listing(app, caller.workspace, paging)
    return Listing(items=[CredentialView(**row.model_dump()) for row in page.items], next_cursor=page.next_cursor)


@router.delete("/credentials/{name}", status_code=204)
async def delete_credential(name: str, caller: Owner, app: App) -> None:
    await credentials.remove(app, caller.workspace, name)
