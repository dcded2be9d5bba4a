"""What a model is shown of a transcript that has outgrown its context.

The objective and people's messages always stay. Of the rest, recent turns are whole, older ones have their results
shortened, and the oldest are left out, each turn with all its calls and results. A window moves in leaps, so that
between them each request begins like the last one, and a provider's cache holds.
"""

from bisect import bisect_left
from dataclasses import dataclass
from operator import attrgetter

from perdure.llm.exchange import Message
from perdure.services.agents.transcript import ALWAYS_SHOWN, STUB_CHARS, Entry

_WHOLE, _KEPT = 0.4, 0.6
"""The shares of the free room that whole turns, and all turns, take after a leap."""
_LEFT_OUT = Message("user", "[Some earlier turns are left out here, to save room. Do not repeat what you have done.]")
_POSITION = attrgetter("position")


@dataclass(frozen=True)
class Window:
    dropped: int = 0
    shortened: int = 0
    """Entries before these positions are left out, or shortened."""
    most_chars: int | None = None
    """For each of the other results, if even the last turn does not fit."""

    def shows(self, entry: Entry) -> bool:
        return entry.position >= self.dropped or entry.kind in ALWAYS_SHOWN

    def messages(self, entries: list[Entry]) -> list[Message]:
        """Every turn comes here with up to thousands of entries, hence the slices."""
        dropped, shortened = (
            bisect_left(entries, at, key=_POSITION) for at in (self.dropped, max(self.dropped, self.shortened))
        )
        shown = [entry.message for entry in entries[:dropped] if entry.kind in ALWAYS_SHOWN]
        shown += [_LEFT_OUT] * bool(self.dropped and entries[dropped:])
        shown += [entry.stub for entry in entries[dropped:shortened]]
        if self.most_chars is None:
            shown += [entry.message for entry in entries[shortened:]]
        else:
            shown += [entry.shortened(self.most_chars) for entry in entries[shortened:]]
        return [message for message in shown if message is not None]

    def size(self, entries: list[Entry]) -> int:
        return sum(message.size for message in self.messages(entries))


def fitted(entries: list[Entry], last: Window, room: float) -> Window:
    """A window of at most `room` bytes, as far as what must stay allows. It never moves back."""
    window = Window(last.dropped, last.shortened)
    if window.size(entries) <= room:
        return window
    free = room - sum(entry.size for entry in entries if entry.kind in ALWAYS_SHOWN) - 2 * _LEFT_OUT.size
    turns = _turns([entry for entry in entries if window.shows(entry) and entry.kind not in ALWAYS_SHOWN])
    if not turns:
        return window
    latest = turns[-1] if turns[-1][0].kind != "history" else []
    used = sum(entry.size for entry in latest)
    dropped = shortened = latest[0].position if latest else turns[-1][-1].position + 1
    for turn in reversed(turns[:-1] if latest else turns):
        whole = sum(entry.size for entry in turn)
        if shortened == dropped and turn[0].position >= last.shortened and used + whole <= _WHOLE * free:
            used, dropped, shortened = used + whole, turn[0].position, turn[0].position
        elif (used := used + sum(_size(entry.stub) for entry in turn)) <= _KEPT * free:
            dropped = turn[0].position
        else:
            break
    window = Window(last.dropped if dropped == turns[0][0].position else dropped, shortened)
    chars = max((len(entry.content["text"]) for entry in latest if entry.kind == "result"), default=0)
    while window.size(entries) > room and chars > STUB_CHARS:
        chars = max(chars * 3 // 4, STUB_CHARS)
        window = Window(window.dropped, shortened, chars)
    return window


def _turns(entries: list[Entry]) -> list[list[Entry]]:
    """What can only be left out together."""
    turns: list[list[Entry]] = []
    for entry in entries:
        if not turns or entry.kind == "reply" or entry.content.get("role") == "user":
            turns.append([])
        turns[-1].append(entry)
    return turns


def _size(message: Message | None) -> int:
    return message.size if message else 0
