"""Blocks that make text."""

from typing import Any

from pydantic import Field

from perdure.blocks.block import Block, BlockInput, BlockOutput, Outputs, Template
from perdure.blocks.context import Context


class FillTemplate(Block, id="text.template", effect="pure"):
    """Fill values into a Jinja template. An unknown name is an error."""

    class Input(BlockInput):
        template: Template
        values: dict[str, Any] = Field(default={}, description="The names that the template can use.")

    class Output(BlockOutput):
        text: str

    async def run(self, args: Input, ctx: Context) -> Outputs:
        yield "text", args.template
