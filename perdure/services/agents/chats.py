"""A chat with the autopilot. Each answer is a run, which is given the words of those before it."""

from uuid import UUID

from perdure.errors import Conflict, Forbidden, Invalid
from perdure.graph.reading import Document
from perdure.graph.values import Json
from perdure.services import runs, starting
from perdure.services.access import Caller
from perdure.services.agents import conversations
from perdure.services.platform import Platform
from perdure.store.tables import Run
from perdure.store.values import decode

_NAME = "autopilot"


async def say(
    platform: Platform,
    caller: Caller,
    message: str,
    after: UUID | None,
    model: str | None,
    budget: float | None,
    key: str | None,
) -> Run:
    """Gives the run that answers. If the run `after` is still at work, that is the one."""
    history: list[Json] = []
    if after:
        last = await runs.get(platform, caller.workspace, after)
        given = await platform.values(last.workspace_id, last.id).value(decode(last.inputs))
        if (last.graph, last.version, last.parent) != (_NAME, starting.UNSTORED, None):
            raise Invalid('"after" must be a run of a chat.')
        if last.started_by != caller.name:
            raise Forbidden(f"This chat is that of {last.started_by}. Begin one of your own.")
        if last.finished_at is None:
            try:
                return await conversations.send(platform, caller, after, message, None, key)
            except Conflict:  # It is about to begin, or to end.
                if (last := await runs.settled(platform, caller, after, 2)).finished_at is None:
                    return await conversations.send(platform, caller, after, message, None, key)
        model, history = model or given["model"], [*given["history"], *await _words(platform, last, given["message"])]
    if model is None:
        raise Invalid('A new chat needs a "model", such as openai/gpt-5-mini.')
    document = {
        "format": 1,
        "name": _NAME,
        "inputs": {"message": "string", "history": "list", "model": "string"},
        "nodes": {
            _NAME: {
                "block": conversations.AUTOPILOT,
                "with": {"model": model},
                "from": {"prompt": "inputs.message", "history": "inputs.history"},
            }
        },
        "outputs": {"text": f"{_NAME}.text"},
    }
    inputs = {"message": message, "history": history, "model": model}
    return await starting.start(platform, caller, starting.Order("", None, inputs, budget, Document(document)), key)


async def _words(platform: Platform, run: Run, first: str) -> list[Json]:
    async with platform.database.reading() as driver:
        later = [said["text"] for said in await conversations.unheard(driver, run.id, f"{_NAME}:1", 0)]
    outputs = await platform.values(run.workspace_id, run.id).value(decode(run.outputs or [{}]))
    answer = outputs.get("text") or f"[No answer: run {run.id} is {run.status}. It may have done part of the work.]"
    return [*({"role": "user", "text": text} for text in (first, *later)), {"role": "assistant", "text": answer}]
