import re
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal

import httpx2
from fastapi import APIRouter, Query
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from perdure.api.common import App, Body, CredentialKeeper, Listing, Pages, PublicUrl, Viewer
from perdure.api.pages.connecting import OAUTH_CALLBACK
from perdure.blocks.catalog.http import HEADER_NAME, web_url
from perdure.blocks.providers import AnyKind
from perdure.errors import Invalid
from perdure.graph.explain import mistake
from perdure.graph.model import Name
from perdure.graph.values import shown
from perdure.services.credentials import oauth, stored
from perdure.store.tables import Credential

router = APIRouter(tags=["credentials"])


def _secret(key: Any) -> str:
    """The message must not repeat the value."""
    if not isinstance(key, str) or not re.fullmatch(r"[\x20-\x7e]{0,20000}", key.strip()):
        raise mistake(
            "A key or token must be one line of printable ASCII text.", "Copy it again, without anything around it."
        )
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


def _password(text: Any) -> str:
    if not isinstance(text, str) or not 0 < len(text) <= 20_000 or re.search(r"[\x00-\x1f\x7f]", text):
        raise mistake("The password must be one line of text.", "Copy it again, without anything around it.")
    return text


def _headers(given: Any) -> dict[str, str]:
    if not isinstance(given, dict) or not 0 < len(given) <= 20:
        raise mistake("Headers are an object of 1 to 20 names and values.", 'Send {"X-Api-Key": "..."}.')
    for name, value in given.items():
        if not re.fullmatch(HEADER_NAME, name) or name.lower() in ("host", "content-length", "transfer-encoding"):
            raise mistake("One of the headers has a name that it cannot have.", "Use a name such as X-Api-Key.")
        if not _secret(value):
            raise mistake("One of the headers is empty.", "Give it a value.")
    return {name: _secret(value) for name, value in given.items()}


def _passable(text: Any) -> bool:
    return isinstance(text, str) and len(text) <= 20_000 and not re.search("[\0\ud800-\udfff]", text)


def _command(given: Any) -> Any:
    if not (isinstance(given, list) and 0 < len(given) <= 200 and all(map(_passable, given)) and given[0]):
        raise mistake("A command is a list of texts: a program, then its arguments.", 'Send ["npx", "-y", "..."].')
    return given


def _variables(given: Any) -> Any:
    if not isinstance(given, dict) or len(given) > 50 or not all(map(_passable, given.values())):
        raise mistake("Variables are an object of up to 50 names and texts.", 'Send {"API_TOKEN": "..."}.')
    if not all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,200}", name) for name in given):
        raise mistake("One of the variables has a name that it cannot have.", "Use a name such as API_TOKEN.")
    if not all(given.values()):
        raise mistake("One of the variables is empty.", "Give it a value.")
    return given


def _endpoint(text: str) -> str:
    if httpx2.URL(web_url(text)).userinfo:
        raise mistake("This URL cannot hold a user or a password.", "Give them as client_id and client_secret.")
    return text


def _object(given: Any) -> Any:
    if not isinstance(given, dict | None):
        raise mistake("This is not an object.", 'Send {"client_id": "..."}.')
    return given


_HIDDEN = Field(json_schema_extra={"writeOnly": True})
_Secret = Annotated[str, BeforeValidator(_secret), _HIDDEN]
_Endpoint = Annotated[str, AfterValidator(_endpoint)]
_Reach = Annotated[stored.Reach, Query(description="`user` for the caller's own credential of this name.")]


class OAuthTerms(Body):
    client_id: Annotated[str, Field(pattern=r"^[ -~]{1,1000}$")]
    client_secret: _Secret = ""
    client_auth: Literal["basic", "post"] = Field(default="basic", description="How the client secret is sent.")
    authorize_url: _Endpoint | None = Field(default=None, description="Needed unless the provider has its own.")
    token_url: _Endpoint | None = None
    scopes: list[Annotated[str, Field(pattern=r"^[!-~]{1,500}$")]] | None = Field(default=None, max_length=100)
    refresh_token: _Secret = Field(default="", description="One that you have already, in place of connecting.")


class NewCredential(Body):
    """With one kind of secret: `api_key`, `username` and `password`, `headers`, `oauth`, or `command` and `env`."""

    provider: Name
    scope: stored.Reach = Field(default="workspace", description="`user`: only for the runs that the caller starts.")
    api_key: _Secret = ""
    username: Annotated[str, Field(pattern=r"^[^\x00-\x1f:]*$", max_length=1000)] | None = None
    password: Annotated[str, BeforeValidator(_password), _HIDDEN] | None = None
    headers: Annotated[dict[str, str], BeforeValidator(_headers), _HIDDEN] | None = None
    oauth: Annotated[OAuthTerms | None, BeforeValidator(_object)] = None
    command: Annotated[list[str], BeforeValidator(_command), _HIDDEN] | None = Field(
        default=None, description="For operators, and the provider `mcp`: a program to run, and its arguments."
    )
    env: Annotated[dict[str, str], BeforeValidator(_variables), _HIDDEN] | None = Field(
        default=None, description="The command's secret environment variables."
    )
    base_url: Annotated[str, AfterValidator(_base_url)] | None = Field(
        default=None, description="Where the provider is reached. An owner may give a private address."
    )
    hosts: list[Annotated[str, AfterValidator(_host)]] = Field(
        default=[], max_length=100, description="For the provider `http`: the only hosts that the secret is sent to."
    )

    def draft(self) -> stored.Draft:
        if sum(map(bool, (self.api_key, self.password, self.headers, self.oauth, self.command))) > 1:
            raise Invalid(
                "A credential has one kind of secret: api_key, username and password, headers, oauth, or command."
            )
        if self.env and not self.command:
            raise Invalid("env holds the variables of a command, so give command too.")
        if (self.username is None) != (self.password is None):
            raise Invalid("Give both username and password, or neither.")
        make = partial(stored.Draft, self.provider, base_url=self.base_url, hosts=self.hosts)
        if self.command:
            return make("command", {"command": self.command, "env": self.env or {}})
        if self.oauth:
            secret = self.oauth.model_dump(include={"client_secret", "refresh_token"})
            return make("oauth", secret, oauth=self.oauth.model_dump(exclude=set(secret), exclude_none=True))
        if self.password:
            return make("password", {"username": self.username, "password": self.password})
        return (
            make("headers", {"headers": self.headers}) if self.headers else make("api_key", {"api_key": self.api_key})
        )


class CredentialView(BaseModel):
    name: str
    provider: str
    scope: stored.Reach
    kind: AnyKind
    status: stored.Status
    base_url: str | None
    hosts: list[str]
    limits: dict[str, int] | None
    updated_at: datetime


class Consent(BaseModel):
    url: str = Field(description="Open it in a browser within 15 minutes.")
    redirect_uri: str = Field(description="Register this with the service.")


def _view(row: Credential) -> CredentialView:
    return CredentialView(**row.model_dump(), scope="user" if row.holder else "workspace")


@router.put("/credentials/{name}")
async def put_credential(name: Name, body: NewCredential, caller: CredentialKeeper, app: App) -> CredentialView:
    """Store or replace a credential. Its secret goes to Vault, and no route gives it back."""
    return _view(await stored.put(app, caller, name, body.scope, body.draft()))


@router.get("/credentials")
async def list_credentials(caller: Viewer, app: App, paging: Pages) -> Listing[CredentialView]:
    """List the workspace's credentials, and the caller's own."""
    page = await stored.listing(app, caller, paging)
    return Listing(items=list(map(_view, page.items)), next_cursor=page.next_cursor)


@router.post("/credentials/{name}/connect")
async def connect_credential(
    name: str, caller: CredentialKeeper, app: App, base: PublicUrl, scope: _Reach = "workspace"
) -> Consent:
    """Begin to connect an OAuth credential. Its status is `ready` once a person has consented."""
    back = f"{base}{OAUTH_CALLBACK}"
    return Consent(url=await oauth.begin(app, caller, name, scope, back), redirect_uri=back)


@router.delete("/credentials/{name}", status_code=204)
async def delete_credential(name: str, caller: CredentialKeeper, app: App, scope: _Reach = "workspace") -> None:
    await stored.remove(app, caller, name, scope)
