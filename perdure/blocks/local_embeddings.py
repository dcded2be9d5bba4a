"""Embeddings from a model that runs in the worker. It is downloaded once, and loaded and run off the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from typing import Any

from perdure.blocks.failures import BlockError, TryAgain
from perdure.settings import cache_folder

MODEL = "local/all-MiniLM-L6-v2"
_SOURCE = "Xenova/all-MiniLM-L6-v2"

# One thread, so that the model is loaded once and a wide run cannot take every core.
_thread = ThreadPoolExecutor(1, "embeddings")


async def embed(texts: list[str]) -> list[list[float]]:
    return await asyncio.get_running_loop().run_in_executor(
        _thread, lambda: [vector.tolist() for vector in _loaded().embed(texts)]
    )


@cache
def _loaded() -> Any:
    if not find_spec("fastembed"):
        raise BlockError(f"{MODEL} needs an extra: pip install 'perdure[embeddings]'.", code="missing-extra")
    import onnxruntime  # type: ignore[import-untyped]
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    onnxruntime.disable_telemetry_events()
    if all(known["model"] != _SOURCE for known in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(_SOURCE, PoolingType.MEAN, True, ModelSource(hf=_SOURCE), dim=384)
    folder = cache_folder() / "models"
    try:
        return TextEmbedding(_SOURCE, cache_dir=str(folder), threads=1)
    except (OSError, ValueError) as error:
        advice = f"It is downloaded from Hugging Face into {folder}: check the network, and that folder."
        raise TryAgain(f"{MODEL} could not be loaded ({type(error).__name__}). {advice}", code="network") from None
