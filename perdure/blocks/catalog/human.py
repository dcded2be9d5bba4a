"""Blocks that ask a person."""

from typing import Any, ClassVar

from pydantic import Field

from perdure.blocks.block import Block, BlockInput, BlockOutput, Branch, Outputs
from perdure.blocks.context import Context
from perdure.blocks.waits import AskPerson
from perdure.graph.model import Approval


class Approve(Block, id="human.approve", effect="pure"):
    """Show data to a person, and wait for the decision."""

    asks: ClassVar[bool] = True

    class Input(BlockInput, Approval):
        data: Any = Field(default=None, description="What the person is shown, and what goes on afterwards.")

    class Output(BlockOutput):
        approved: Branch[Any] = Field(description="The data, with the person's edits.")
        rejected: Branch[Any] = Field(description="The data as it was shown.")
        expired: Branch[Any] = Field(description="The data, if nobody decided in time.")
        comment: str = Field(description="What the person wrote, or empty text.")

    async def run(self, args: Input, ctx: Context) -> Outputs:
        if not ctx.resumed:
            terms = Approval.model_validate(args.model_dump(exclude={"data"}))
            raise AskPerson(terms, args.data, review=True)
        yield ctx.memo["status"], ctx.memo["data"]
        yield "comment", ctx.memo["comment"]
