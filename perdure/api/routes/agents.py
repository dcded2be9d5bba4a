from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter
from pydantic import AfterValidator, BaseModel, Field

from perdure.api.common import App, Body, IdempotencyKey, Listing, Pages, Runner, Viewer
from perdure.api.views import RunView, run_view
from perdure.graph.explain import mistake
from perdure.graph.model import Credits
from perdure.services.agents import chats, conversations, transcript

router = APIRouter(tags=["agents"])


def _not_blank(text: str) -> str:
    if not text.strip():
        raise mistake("The message is empty.", "Say something.")
    return text


_Text = Annotated[str, Field(max_length=1_000_000), AfterValidator(_not_blank)]


class Message(Body):
    text: _Text
    step: str | None = Field(default=None, description="The agent's step or node, if several are at work.")


class Chat(Body):
    message: _Text
    after: Annotated[UUID, Field(strict=False)] | None = Field(default=None, description="The chat's last run.")
    model: str | None = Field(default=None, description="If unset, that of the last run.")
    budget: Credits | None = Field(default=None, description="For this answer, with all the runs that it starts.")


class EntryView(BaseModel):
    position: int
    turn: int
    kind: transcript.Kind
    content: dict[str, Any]
    at: datetime


class RequestView(BaseModel):
    settings: dict[str, Any] = Field(description="The model, its parameters, and the objective's images.")
    system: str
    tools: list[dict[str, Any]]
    messages: list[dict[str, Any]]


@router.post("/runs/{run_id}/messages")
async def send_message(run_id: UUID, body: Message, caller: Runner, app: App, key: IdempotencyKey = None) -> RunView:
    """Say something to an agent at work. It is told in its next turn."""
    return await run_view(app, await conversations.send(app, caller, run_id, body.text, body.step, key))


@router.get("/runs/{run_id}/steps/{step}/transcript")
async def read_transcript(run_id: UUID, step: str, caller: Viewer, app: App, paging: Pages) -> Listing[EntryView]:
    """List an agent's whole transcript, however little of it the model still sees."""
    page = await conversations.entries(app, caller.workspace, run_id, step, paging)
    return Listing(items=[EntryView(**row.model_dump()) for row in page.items], next_cursor=page.next_cursor)


@router.get("/runs/{run_id}/steps/{step}/request")
async def read_request(run_id: UUID, step: str, caller: Viewer, app: App) -> RequestView:
    """Give what the model received in one turn, in a form that is the same for every provider."""
    settings, setup, messages = await conversations.received(app, caller.workspace, run_id, step)
    tools = [{key: tool[key] for key in ("name", "description", "schema")} for tool in setup["tools"]]
    said = [{key: value for key, value in asdict(message).items() if value or key == "text"} for message in messages]
    return RequestView(settings=settings, system=setup["system"], tools=tools, messages=said)


@router.post("/chat")
async def chat(body: Chat, caller: Runner, app: App, key: IdempotencyKey = None) -> RunView:
    """Say something to the autopilot. The run's output `text` is its answer."""
    return await run_view(app, await chats.say(app, caller, body.message, body.after, body.model, body.budget, key))
