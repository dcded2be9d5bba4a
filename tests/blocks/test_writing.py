"""Blocks as a plugin's author meets them."""

import json
import os
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, Field

import perdure
from perdure import Block, BlockError, BlockInput, BlockOutput, ProviderBuilder, Stream, Uncertain
from perdure.blocks.registry import Registry, installed
from tests.support import stack


class Hit(BaseModel):
    title: str


def yielding(*yields):
    class Sample(Block, id="test.sample", effect="repeatable"):
        class Input(BlockInput):
            limit: int = Field(default=5, le=20)

        class Output(BlockOutput):
            hit: Stream[Hit]
            count: int = Field(ge=0)
            anything: object

        async def run(self, args, ctx):
            for item in yields:
                if isinstance(item, Exception):
                    raise item
                yield item

    return Sample


@pytest.mark.parametrize(
    ("yields", "message"),
    [
        ([("hits", 1)], 'test.sample has no output "hits". Did you mean "hit"?'),
        ([("hit", {"title": 5})], 'The output "hit.title": Expected text, but got 5.'),
        ([("count", -1)], 'The output "count": -1 is too small.'),
        ([("count", 1), ("count", 2)], 'The output "count" was yielded twice'),
        ([("anything", object())], 'The output "anything" is not JSON'),
        ([("anything", [float("nan")])], 'The output "anything" holds a number that is not finite.'),
    ],
)
async def test_a_wrong_yield_names_its_pin(run, yields, message):
    with pytest.raises(BlockError) as failure:
        await run(yielding(*yields))

    assert (failure.value.code, failure.value.message[: len(message)]) == ("invalid-output", message)


async def test_a_wrong_input_names_its_pin(run):
    with pytest.raises(BlockError, match='The input "limit": 50 is too large'):
        await run(yielding(), limit=50)


async def test_an_exception_of_the_blocks_own_leaves_its_effect_uncertain(run):
    with pytest.raises(Uncertain, match="raised KeyError"):
        await run(yielding(KeyError("x")))


async def test_a_fault_in_any_hook_of_a_block_is_its_steps_failure(run):
    class Faulty(yielding(), id="test.faulty"):
        def effect_of(self, args):
            return args.typo

    with pytest.raises(BlockError, match="raised AttributeError"):
        await run(Faulty)


def test_a_provider_supplies_the_cost_unless_the_block_has_its_own():
    builder = ProviderBuilder("crm").with_oauth(
        authorize_url="https://a.test", token_url="https://t.test", scopes=["read"]
    )
    crm = builder.with_base_cost(credits=0.1).build()

    class Usual(yielding(), id="crm.usual", provider=crm):
        pass

    class Free(Usual, id="crm.free", provider=crm, cost=0):
        pass

    assert (str(Usual.cost), Free.cost, Usual.category, Usual.effect) == ("0.1", 0, "crm", "once")
    assert (crm.oauth.scopes, crm.needs) == (("read",), {"secret"})
    with pytest.raises(ValueError, match="A cost must be"):
        builder.with_base_cost(credits=-1)


@pytest.mark.parametrize(
    "options", [{"id": "Bad Id"}, {"id": "a.b", "effect": "safe"}, {"id": "a.b", "effect": "pure", "cost": 1}]
)
def test_a_faulty_declaration_fails_where_it_is_written(options):
    with pytest.raises(TypeError, match="Block Faulty: "):
        type("Faulty", (yielding(),), {}, **options)


def test_a_plugin_cannot_take_another_blocks_id():
    registry = Registry()
    registry.add(first := yielding())

    with pytest.raises(ValueError, match="is taken"):
        registry.add(SimpleNamespace(block=yielding()))
    assert registry.blocks == {"test.sample": first}


def test_plugins_are_found_by_entry_point_and_a_broken_one_is_named():
    result = stack.perdure("blocks", "acme.search", "--json", env=os.environ | {"PYTHONPATH": str(stack.PLUGIN)})
    entry = json.loads(result.stdout)

    assert (entry["category"], entry["provider"], entry["cost"]) == ("acme", "websearch", 2)
    assert (entry["inputs"]["properties"]["limit"]["maximum"], entry["outputs"]["properties"]["hit"]["x-stream"]) == (
        20,
        True,
    )
    assert 'plugin "broken"' in result.stderr


def test_schemas_carry_hints_for_forms():
    assert installed()["ai.generate"].inputs["properties"]["prompt"]["format"] == "template"
    assert installed()["flow.sleep"].inputs["properties"]["duration"]["format"] == "time-span"


def test_every_public_name_can_be_imported():
    assert all(getattr(perdure, name) is not None for name in perdure.__all__)
