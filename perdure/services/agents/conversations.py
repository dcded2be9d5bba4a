"""What people can do with an agent: send it a message, read its transcript, and see what its model received."""

from uuid import UUID

from sqlmodel import col, select

from perdure.errors import Conflict, Forbidden, Invalid, NotFound
from perdure.graph.explain import listed
from perdure.graph.values import Json
from perdure.llm.exchange import Message
from perdure.services import audit, control, runs
from perdure.services.access import Caller
from perdure.services.agents import transcript
from perdure.services.agents.window import Window
from perdure.services.platform import Platform
from perdure.store.database import Driver
from perdure.store.journal import Journal
from perdure.store.pages import Page, Paging, page
from perdure.store.tables import Run, Step, Utterance
from perdure.store.values import decode

MESSAGE = "agent.message"
AUTOPILOT, TURN_BLOCK = "ai.autopilot", "ai.turn"


async def send(platform: Platform, caller: Caller, run_id: UUID, text: str, step: str | None, key: str | None) -> Run:
    """The agent is given the text in its next turn, and does not end before. The same `key` again sends nothing."""
    async with platform.journal(caller.workspace, run_id) as journal:
        if await control.was_sent(journal, MESSAGE, key):
            return journal.run
        control.check_live(journal.run)
        agent = await _listener(platform, journal, step)
        if agent.block == AUTOPILOT and caller.name != journal.run.started_by:
            raise Forbidden(f"The autopilot acts with the rights of {journal.run.started_by}, and obeys only them.")
        journal.log(MESSAGE, agent.id, agent.node, text=text, by=caller.name, key=key)
        audit.record(journal.session, caller, "run.messaged", run_id, step=agent.id)
    return journal.run


async def _listener(platform: Platform, journal: Journal, name: str | None) -> Step:
    ended = select(Utterance.step).where(Utterance.run_id == journal.run.id, Utterance.kind == "end")
    blocks = [block for block, kind in platform.registry.blocks.items() if hasattr(kind, "parts")]
    query = select(Step).where(Step.run_id == journal.run.id, col(Step.finished_at).is_(None))
    agents = (await journal.session.exec(query.where(col(Step.block).in_(blocks), col(Step.id).not_in(ended)))).all()
    if name is None:  # The outermost, and not one that it has called.
        found = [agent for agent in agents if not any(agent.id.startswith(f"{other.id}.") for other in agents)]
    else:
        found = [agent for agent in agents if name in (agent.id, agent.node)]
    if not found:
        raise Conflict(f"No agent{f' called {name}' if name else ''} is at work in this run just now.", code="no-agent")
    if len(found) > 1:
        raise Invalid(f"Several agents are at work. Name one as the step: {listed([a.id for a in found[:6]], 'or')}.")
    return found[0]


async def entries(platform: Platform, workspace: UUID, run_id: UUID, step: str, paging: Paging) -> Page[Utterance]:
    await runs.step(platform, workspace, run_id, step)
    query = select(Utterance).where(Utterance.run_id == run_id, Utterance.step == step)
    async with platform.database.transaction() as session:
        return await page(session, query, paging, Utterance.position)


async def received(platform: Platform, workspace: UUID, run_id: UUID, step: str) -> tuple[Json, Json, list[Message]]:
    """A turn's settings, its agent's setup, and the messages of its last attempt, as that attempt put them together."""
    row = await runs.step(platform, workspace, run_id, step)
    if row.block != TURN_BLOCK or "shown" not in (row.inputs or ()):
        raise NotFound("turn of an agent", step)
    values = platform.values(workspace, run_id)
    inputs = {pin: await values.value(decode(entry)) for pin, entry in row.inputs.items()}
    shown = inputs.pop("shown")
    window = Window(**shown["window"])
    async with platform.database.reading() as driver:
        found = await transcript.read(driver, run_id, step.rpartition(".")[0], 0, window.dropped, shown["entries"])
    if not found or found[-1].position + 1 < shown["entries"]:
        raise Conflict("This turn has not been sent to the model.")
    images = next(entry.content["images"] for entry in found if entry.kind == "objective")
    return inputs | {"images": images}, found[0].content, window.messages(found)


async def unheard(driver: Driver, run: UUID, agent: str, after: int) -> list[dict[str, Json]]:
    """The messages for an agent after one of its run's events, each with the number of its own."""
    query = "SELECT id, data FROM events WHERE run_id = $1 AND id > $2 AND type = $3 AND step = $4 ORDER BY id"
    found = await driver.fetch(query, run, after, MESSAGE, agent)
    return [{"text": data["text"], "by": data["by"], "event": event} for event, data in found]
