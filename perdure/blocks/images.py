"""Images for a model. A URL is fetched here, not by the model's server, so that private addresses stay refused."""

import asyncio
from typing import Annotated

import httpx2
from pydantic import AfterValidator

from perdure.blocks.context import Context, File
from perdure.blocks.failures import BlockError, TryAgain
from perdure.blocks.network import failure_of
from perdure.graph.explain import mistake
from perdure.graph.values import shown
from perdure.llm.exchange import Image
from perdure.llm.media import image_format

MAX_IMAGES = 20
MAX_IMAGE_BYTES = 20_000_000
_FETCH_SECONDS = 60
_MAX_REDIRECTS = 5


def _url(text: str) -> str:
    try:
        if httpx2.URL(text).scheme in ("http", "https"):
            return text
    except httpx2.InvalidURL:
        pass
    raise mistake(
        f"{shown(text)} is neither a file nor a URL.", "Wire a file, or give a URL that starts with https://."
    )


ImageUrl = Annotated[str, AfterValidator(_url)]


async def load_image(source: File | str, ctx: Context) -> Image:
    ctx.charge(0)  # Whatever fails here, no model has been paid.
    if isinstance(source, File):
        name, content = f'"{source.name}"', await ctx.read(source)
    else:
        name = f"at {httpx2.URL(source).host}"
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                content = await _fetch(source, ctx)
        except TimeoutError:
            raise TryAgain(f"The image {name} did not come within {_FETCH_SECONDS}s.", code="timeout") from None
        except httpx2.HTTPError as error:
            raise failure_of(error) from None
    if len(content) > MAX_IMAGE_BYTES:
        raise BlockError(f"The image {name} is over {MAX_IMAGE_BYTES // 10**6} MB. Scale it down.", code="too-large")
    if (kind := image_format(content)) is None:
        raise BlockError(f"The image {name} is not a PNG, JPEG, GIF or WebP. Convert it.", code="invalid-input")
    return Image(f"image/{kind}", content)


async def _fetch(url: str, ctx: Context) -> bytes:
    """Stops once it has too much."""
    http = ctx._world.network.client(ctx._traffic)  # Not `ctx.http`, which may reach the credential's address.
    for left in reversed(range(_MAX_REDIRECTS + 1)):
        async with http.stream("GET", url) as response:
            if left and response.next_request:
                url = str(response.next_request.url)
                continue
            content = bytearray()
            async for chunk in response.raise_for_status().aiter_bytes():
                content += chunk
                if len(content) > MAX_IMAGE_BYTES:
                    break
            break
    return bytes(content)
