"""Values as the engine holds them. It counts, queues and hands on parcels, and never looks inside one."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from perdure.graph.values import Json


@dataclass(frozen=True, slots=True)
class Parcel:
    """One value, the reason why a value is missing, or `count` stored values from position `start` of `ref`."""

    value: Json = None
    missing: str | None = None
    ref: str | None = None
    start: int = 0
    count: int = 1


Parcels: TypeAlias = list[Parcel]
ByWire: TypeAlias = dict[int, Parcels]


def count(parcels: Parcels) -> int:
    return sum(parcel.count for parcel in parcels)


def weight(lists: Iterable[Parcels]) -> int:
    """About how many bytes they add to a payload. Workflows branch on it, so the formula cannot change."""
    return sum(80 + len(json.dumps(parcel.value)) for parcels in lists for parcel in parcels)


def take(parcels: Parcels, wanted: int) -> Parcels:
    """Removes that many values from the front."""
    taken = []
    while wanted:
        if (head := parcels[0]).count <= wanted:
            taken.append(parcels.pop(0))
        else:
            parcels[0] = replace(head, start=head.start + wanted, count=head.count - wanted)
            taken.append(replace(head, count=wanted))
        wanted -= taken[-1].count
    return taken


def take_last(parcels: Parcels) -> Parcel:
    tail = parcels[-1]
    if tail.count == 1:
        return parcels.pop()
    parcels[-1] = replace(tail, count=tail.count - 1)
    return replace(tail, start=tail.start + tail.count - 1, count=1)
