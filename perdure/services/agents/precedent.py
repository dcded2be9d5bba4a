"""For a retry: what followed this very point of an agent's transcript in the runs before.

A turn is taken over only if the model is given exactly what it was given then. So failures that it has answered stay
failures, and people's messages come again where they came.
"""

from dataclasses import dataclass, field
from uuid import UUID

from perdure.graph.values import Json
from perdure.services.agents import conversations, transcript
from perdure.services.agents.transcript import Entry
from perdure.store.database import Driver

_SAME_POINT = """
SELECT t.run_id, t.step, (
    SELECT min(position) FROM transcripts later
    WHERE (later.run_id, later.step) = (t.run_id, t.step) AND later.position > t.position AND later.kind = 'reply'
) FROM steps s JOIN transcripts t ON (t.run_id, t.step) = (s.run_id, s.id)
WHERE s.run_id = ANY($1) AND s.place = $2 AND s.node = $3 AND t.position = $4 AND t.follows = $5
ORDER BY array_position($1, s.run_id), s.id = $6 DESC
"""
_HEARD = "SELECT content FROM transcripts WHERE run_id = $1 AND step = $2 AND kind = 'person'"


@dataclass(frozen=True)
class Precedent:
    failures: dict[str, str] = field(default_factory=dict)
    """The results that the model has answered, of the calls that failed, by the calls' ids."""
    messages: list[dict[str, Json]] = field(default_factory=list)
    """What people said, including what the agent never got to hear."""


async def after(driver: Driver, lineage: list[UUID], place: str, node: str, agent: str, anchor: Entry) -> Precedent:
    """`anchor` is a reply, or the objective."""
    for run, step, reply in await driver.fetch(
        _SAME_POINT, lineage, place, node, anchor.position, anchor.follows, agent
    ):
        same, *entries = await transcript.read(driver, run, step, anchor.position, end=reply or 2**31 - 1)
        if same.chain != anchor.chain:
            continue
        said = [entry.content for entry in entries if entry.kind == "person"]
        if reply is None:
            heard = max((content["event"] for [content] in await driver.fetch(_HEARD, run, step)), default=0)
            said += await conversations.unheard(driver, run, step, heard)
        results = [entry.content for entry in entries if entry.kind == "result" and reply]
        failures = {result["call"]: result["text"] for result in results if result["failed"]}
        return Precedent(failures, [message | {"event": 0} for message in said])
    return Precedent()
