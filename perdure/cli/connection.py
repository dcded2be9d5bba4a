"""Finds the server: the one in PERDURE_URL, or else the local stack, which is started if it is not up."""

import os
import re
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.errors import Invalid

if TYPE_CHECKING:
    from perdure.client.api import Api

RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or its first characters.")]


def is_remote() -> bool:
    return bool(os.environ.get("PERDURE_URL"))


def connect() -> "Api":
    from perdure.client.api import Api

    url, key = os.environ.get("PERDURE_URL"), os.environ.get("PERDURE_API_KEY", "").strip()
    if not re.fullmatch(r"[\x21-\x7e]*", key):
        raise Invalid("PERDURE_API_KEY holds a space or a character that no key has. Copy the key again.")
    if url:
        if not key:
            raise Invalid("PERDURE_URL is set, so set PERDURE_API_KEY to a key for that server.")
        if not re.fullmatch(r"https?://[\w.\[\]:-]+(/\S*)?", url) or re.search(r":[^\d/\]][^/\]]*(/|$)", url[6:]):
            raise Invalid("PERDURE_URL must look like https://perdure.example.com or http://127.0.0.1:8080.")
        return Api(url, key, patience=10)
    from perdure.local import Installation

    installation = Installation()
    return Api(installation.up().url, key or installation.token())


def full_id(api: "Api", text: str, *lists: str) -> str:
    """The whole id of a run, or of whatever else `lists` hold, from its first characters."""
    if re.fullmatch(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", text):
        return text.lower()
    pages = [
        api.get(path, limit=1000, status="pending" if path == "/approvals" else None) for path in lists or ["/runs"]
    ]
    found = [item["id"] for page in pages for item in page["items"] if len(text) >= 4 and item["id"].startswith(text)]
    if len(found) != 1:
        hint = " `perdure runs` lists the ids of runs." if not lists or "/runs" in lists else ""
        raise Invalid(f'"{text}" is not the start of exactly one recent id.{hint}')
    return str(found[0])


def route(kind: str, name: str) -> str:
    from perdure.client.api import segment

    return f"/{kind}/{segment(name)}"
