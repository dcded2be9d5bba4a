"""Embeddings and pictures, in OpenAI's format."""

import base64
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import httpx2

from perdure.llm.calls import post, readable, whole_body
from perdure.llm.exchange import Endpoint, UnreadableReply, Usage, size_of, usage

# OpenAI takes 300,000 tokens at once. Fewer texts than its 2,048 keep a reply quick to parse.
_BATCH_TEXTS, _BATCH_BYTES = 64, 250_000
_SIGNATURES = {b"\x89PNG\r\n\x1a\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}


def image_format(content: bytes) -> str | None:
    """By the content, since providers refuse an image that is not what it is said to be."""
    if content[:4] == b"RIFF" and content[8:12] == b"WEBP":
        return "webp"
    return next((name for start, name in _SIGNATURES.items() if content.startswith(start)), None)


def batches(texts: Sequence[str]) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for text in texts:
        if batch and (len(batch) == _BATCH_TEXTS or size + size_of(text) > _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += size_of(text)
    if batch:
        yield batch


async def embed(
    model: str, texts: list[str], dimensions: int | None, endpoint: Endpoint, http: httpx2.AsyncClient
) -> tuple[list[list[float]], Usage | None]:
    body = {"model": model.partition("/")[2], "input": texts, "encoding_format": "float", "dimensions": dimensions}
    async with post(model, "/embeddings", body, endpoint, http) as response:
        with readable():
            reply = await whole_body(response)
            rows = sorted(reply["data"], key=lambda row: row.get("index") or 0)
            vectors = [row["embedding"] for row in rows]
            if len(vectors) != len(texts) or len(set(map(len, vectors))) != 1:
                raise UnreadableReply
            if not all(vector and isinstance(vector, list) and math.isfinite(sum(vector)) for vector in vectors):
                raise UnreadableReply
            counted = usage((reply.get("usage") or {}).get("prompt_tokens"), 0)
            return [list(map(float, vector)) for vector in vectors], counted


async def draw(
    model: str, prompt: str, size: str | None, quality: str | None, endpoint: Endpoint, http: httpx2.AsyncClient
) -> tuple[bytes, Usage | None]:
    body = {"model": model.partition("/")[2], "prompt": prompt, "size": size, "quality": quality}
    if not model.startswith(("openai/gpt-", "openai/chatgpt-")):  # Those refuse it, and the others default to a link.
        body["response_format"] = "b64_json"
    async with post(model, "/images/generations", body, endpoint, http) as response:
        with readable():
            reply = await whole_body(response)
            content, used = base64.b64decode(reply["data"][0]["b64_json"]), reply.get("usage") or {}
            if image_format(content) is None:
                raise UnreadableReply
            counted = usage(used.get("input_tokens"), used.get("output_tokens"))
            return content, counted and replace(counted, image_tokens=counted.output_tokens)
