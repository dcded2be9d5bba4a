"""Embeddings and images that need no model."""

import base64
import math
import re
import struct
import zlib

from perdure.graph.values import Json
from perdure.testing.script import Answer, Received, Refusal

DIMENSIONS = 256


def texts_of(request: Received) -> list[str]:
    sent = request.body["input" if request.protocol == "embeddings" else "prompt"]
    texts = [sent] if isinstance(sent, str) else sent
    if not 1 <= len(texts) <= 2048 or not all(text and isinstance(text, str) for text in texts):
        raise Refusal("The input must be from 1 to 2048 texts, none of them empty.")
    return texts


def embeddings(request: Received, answer: Answer) -> Json:
    """Texts that share words come out close."""
    rows, size = [], request.body.get("dimensions", DIMENSIONS)
    for index, text in enumerate(texts_of(request)):
        counts = [0] * size
        for word in re.findall(r"\w+", text.lower()) or [text]:
            counts[zlib.crc32(word.encode()) % size] += 1
        length = math.hypot(*counts)
        vector: Json = [count / length for count in counts]
        if request.body.get("encoding_format") == "base64":
            vector = base64.b64encode(struct.pack(f"<{size}f", *vector)).decode()
        rows.append({"object": "embedding", "index": index, "embedding": vector})
    tokens = answer.tokens[0] if answer.tokens else request.tokens
    used = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": request.model, "data": rows, "usage": used}


def images(request: Received, answer: Answer) -> Json:
    read, written = answer.tokens or (request.tokens, 1000)
    used = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    return {"created": 1, "data": [{"b64_json": base64.b64encode(pixel()).decode()}], "usage": used}


def pixel() -> bytes:
    """A PNG of one grey pixel."""
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0), b"IDAT" + zlib.compress(b"\0\x80"), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
