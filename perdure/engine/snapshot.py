"""The engine's state as JSON, and the difference between two such snapshots.

A difference is a JSON merge patch (RFC 7386). That is exact here because a snapshot leaves defaults out, so it
holds no null, and users' data lies only inside lists, which a patch replaces whole.
"""

from pydantic import TypeAdapter
from pydantic_core import to_json

from perdure.engine.state import State
from perdure.graph.values import Json

_STATE = TypeAdapter(State)


def dump(state: State) -> dict[str, Json]:
    snapshot: dict[str, Json] = _STATE.dump_python(state, mode="json", exclude_defaults=True)
    return snapshot


def load(snapshot: dict[str, Json]) -> State:
    return _STATE.validate_python(snapshot)


def difference(before: dict[str, Json], after: dict[str, Json]) -> dict[str, Json]:
    patch: dict[str, Json] = {key: None for key in before if key not in after}
    for key, new in after.items():
        old = before.get(key)
        if to_json(old) != to_json(new):  # As text, since Python holds 1, 1.0 and True to be equal.
            patch[key] = difference(old, new) if isinstance(old, dict) and isinstance(new, dict) else new
    return patch


def patched(before: dict[str, Json], patch: dict[str, Json]) -> dict[str, Json]:
    after = dict(before)
    for key, new in patch.items():
        if new is None:
            del after[key]
        else:
            after[key] = patched(before.get(key, {}), new) if isinstance(new, dict) else new
    return after
