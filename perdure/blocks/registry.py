"""Finds blocks: the built-in ones, and those of packages with a `perdure.blocks` entry point.

An entry point names a module, a package or one block class. A plugin that cannot be loaded is logged and left out,
so that it cannot take the other blocks with it.
"""

import importlib
import logging
import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points

from perdure.blocks import catalog
from perdure.blocks.block import Block
from perdure.blocks.providers import Provider
from perdure.blocks.spec import spec_of
from perdure.graph.catalog import BlockSpec

ENTRY_POINTS = "perdure.blocks"

_log = logging.getLogger(__name__)


class Registry(Mapping[str, BlockSpec]):
    """As a mapping, it is the compiler's catalogue."""

    def __init__(self) -> None:
        self.blocks: dict[str, type[Block]] = {}
        self.providers: dict[str, Provider] = {}

    def add(self, source: object) -> None:
        """Adds the blocks and providers of a module or package, or one block: all of them, or none."""
        found = list(_members(source))
        blocks = dict(self.blocks)
        for block in found:
            if isinstance(block, type) and blocks.setdefault(block.id, block) is not block:
                raise ValueError(f'The block id "{block.id}" is taken by {blocks[block.id].__module__}.')
        self.blocks = blocks
        for member in found:
            if provider := member if isinstance(member, Provider) else member.provider:
                self.providers.setdefault(provider.name, provider)

    def __getitem__(self, block_id: str) -> BlockSpec:
        return spec_of(self.blocks[block_id])

    def __iter__(self) -> Iterator[str]:
        return iter(self.blocks)

    def __len__(self) -> int:
        return len(self.blocks)


@cache
def installed() -> Registry:
    registry = Registry()
    registry.add(catalog)
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            registry.add(entry.load())
        except Exception as error:
            _log.warning('The block plugin "%s" (%s) was not loaded: %s', entry.name, entry.value, error)
    return registry


def _members(source: object) -> Iterator[type[Block] | Provider]:
    for member in [source] if isinstance(source, type) else list(vars(source).values()):
        if isinstance(member, Provider) or (
            isinstance(member, type) and issubclass(member, Block) and "id" in vars(member)
        ):
            yield member
        elif isinstance(member, dict):
            yield from (value for value in member.values() if isinstance(value, Provider))
    for module in pkgutil.iter_modules(getattr(source, "__path__", [])):
        if not module.name.startswith("_"):
            yield from _members(importlib.import_module(f"{source.__name__}.{module.name}"))  # type: ignore[attr-defined]
