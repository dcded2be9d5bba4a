"""Whether a person's edit of a value keeps its type, so that what was wired to the original still works."""

from collections.abc import Iterator

from perdure.errors import Problem
from perdure.graph.paths import Path, show
from perdure.graph.values import Json, kind_of, shown, spoken

_SAMPLE = 20


def misfits(original: Json, edited: Json, at: Path = ("data",)) -> Iterator[Problem]:
    """Values may change, and keys and items may be added. No key may go, and no part may change its kind."""
    before, after = (kind_of(value).replace("integer", "number") for value in (original, edited))
    if original is None:
        return
    if before != after:
        message = f"{show(at)} was {spoken(before)}, and cannot become {shown(edited)}."
        yield Problem("invalid-value", show(at), message, f"Give {spoken(before)}.")
    elif isinstance(original, dict):
        for key, value in original.items():
            if key in edited:
                yield from misfits(value, edited[key], (*at, key))
            else:
                yield Problem(
                    "missing-key", show((*at, key)), f"{show((*at, key))} is missing.", "Send the whole data."
                )
    elif isinstance(original, list) and original:
        for index, item in enumerate(edited):
            models = [*original[index : index + 1], *original[:_SAMPLE]]
            if all(next(misfits(model, item), None) for model in models):
                yield from misfits(models[0], item, (*at, index))
