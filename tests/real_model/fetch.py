"""Fetches llama.cpp and a small model into the cache, once."""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler
from filelock import FileLock

from perdure.local.programs import cache_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent


def install():
    """The server's program and the model's file."""
    folder = cache_folder() / "real-model"
    folder.mkdir(parents=True, exist_ok=True)
    prefix, weights = folder / "llama.cpp", folder / "smollm2-135m.gguf"
    with FileLock(folder / "lock"):
        if not (prefix / "installed").exists():
            asyncio.run(_llama_cpp(prefix, folder))
            (prefix / "installed").touch()
        if not weights.exists():
            partial = weights.with_suffix(".partial")
            isolated = ["uv", "run", "--quiet", "--no-project", "--isolated", "--python", sys.executable]
            needs = ["--with", "gguf", "--with", "huggingface-hub", "--with", "safetensors"]
            subprocess.run([*isolated, *needs, HERE / "convert.py", MODEL, partial], check=True)
            partial.rename(weights)
    return prefix / "bin" / "llama-server", weights


async def _llama_cpp(prefix, cache):
    gateway, machine = rattler.Gateway(cache_dir=cache / "index"), rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["llama.cpp * cpu*"], gateway=gateway, virtual_packages=machine)
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    sys.stdout.write("{}\n{}\n".format(*install()))
