"""Durable AI agents, drawn as graphs of typed blocks and run on Temporal.

The names here are the public Python interface. They load on first use, because Temporal's sandbox imports this
module again for every run and `perdure --help` must be quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.blocks.block import Block, BlockInput, BlockOutput, Branch, Outputs, Stream, Template
    from perdure.blocks.context import Context, File
    from perdure.blocks.failures import BlockError, TryAgain, Uncertain
    from perdure.blocks.providers import Credential, ProviderBuilder
    from perdure.blocks.waits import CallAgain

__all__ = [
    "Block",
    "BlockError",
    "BlockInput",
    "BlockOutput",
    "Branch",
    "CallAgain",
    "Context",
    "Credential",
    "File",
    "Outputs",
    "ProviderBuilder",
    "Stream",
    "Template",
    "TryAgain",
    "Uncertain",
]

_MODULES = ("failures", "waits", "providers", "context", "block")


def __getattr__(name: str) -> object:
    for module in _MODULES if name in __all__ else ():
        if hasattr(found := import_module(f"perdure.blocks.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module 'perdure' has no attribute {name!r}")
