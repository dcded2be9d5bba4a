"""Reads a YAML or JSON file into plain values, remembering each part's line.

Scalars follow YAML 1.2, so `no`, `on` and dates stay text; so do digits with a leading zero. Every limit is
checked while the file is read, before the work that it bounds.
"""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NoReturn

import yaml

from perdure.errors import Invalid, Problem
from perdure.graph.paths import Path, show
from perdure.graph.values import MAX_DEPTH, Json, flaw, shown

MAX_BYTES = 5_000_000
MAX_VALUES = 500_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WORDS: dict[str, Json] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]*)|0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|(?:0|[1-9][0-9]*)(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[\[\]{}\n]|[^\s,:\[\]{}]+')
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "map", "seq"))}
_YAML_HINT = (
    'Indent with plain spaces, not tabs, and comment with "#". Put quotes around text that starts with a symbol, such '
    'as ">", or that holds ": ", " #", braces or brackets.'
)
_TOO_DEEP = f"The file is nested more than {MAX_DEPTH} levels deep."
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Document:
    data: Json
    lines: dict[Path, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def line(self, path: Path) -> int | None:
        """The line of a part, or of the nearest part around it."""
        return next((self.lines[path[:n]] for n in range(len(path), -1, -1) if path[:n] in self.lines), None)


def unicode_encoding(content: bytes) -> str:
    """The Unicode encoding that a file's first bytes point to."""
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    head = content[:200]
    for zeros, others, encoding in ((head[1::2], head[::2], "utf-16-le"), (head[::2], head[1::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2 > others.count(0):
            return encoding
    return "utf-8-sig"


def read(content: bytes) -> Document:
    """Raises Invalid if the file cannot be read at all. Duplicate keys are left in `problems`."""
    if len(content) > MAX_BYTES:
        _refuse("too-large", f"The file is larger than {MAX_BYTES // 10**6} MB.", "Pass bulky data as a file input.")
    try:
        text = content.decode(unicode_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        _refuse("encoding", "The file is not UTF-8 or UTF-16 text.", "Save it as UTF-8.", line)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    builder = _Builder()
    try:
        for event in _json_events(text) if _is_json(text) else yaml.parse(text, _Loader):
            builder.take(event)
    except yaml.MarkedYAMLError as error:
        at = error.problem_mark.line + 1 if error.problem_mark else None
        if "nesting depth" in str(error.problem):  # The parser looks ahead, and can meet its own limit before ours.
            _refuse("too-deep", _TOO_DEEP, "Flatten it.", at)
        began = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        _refuse("syntax", f"This is not valid YAML or JSON: {error.problem}{began}.", _YAML_HINT, at)
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        _refuse("syntax", "The file holds a control character.", "Remove it, or escape it in double quotes.", line)
    return builder.document


def _refuse(code: str, message: str, hint: str, line: int | None = None, path: Path = ()) -> NoReturn:
    raise Invalid(message, problems=[Problem(code, show(path), message, hint, line)])


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True


def _json_events(text: str) -> Iterator[yaml.Event]:
    """JSON as YAML's events. YAML's own parser refuses some JSON, such as escaped emoji, and folds some text."""
    line = 0
    for match in _JSON_TOKEN.finditer(text):
        token, mark = match[0], yaml.Mark("", 0, line, 0, None, 0)
        if token == "\n":
            line += 1
        elif token in "{[":
            yield (yaml.MappingStartEvent if token == "{" else yaml.SequenceStartEvent)(None, None, True, mark)
        elif token in "}]":
            yield yaml.MappingEndEvent(mark)
        elif token[0] == '"':
            yield yaml.ScalarEvent(None, None, (False, True), json.loads(token), mark)
        else:
            yield yaml.ScalarEvent(None, None, (True, False), token, mark)


@dataclass
class _Open:
    """A list or object whose end has not been read."""

    value: Json
    path: Path
    anchor: str | None
    values_before: int
    characters_before: int
    key: str | None = None
    merging: bool = False
    merged: set[str] = field(default_factory=set)


class _Builder:
    def __init__(self) -> None:
        self.document = Document(None)
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[Json, int, int]] = {}
        self._values = self._characters = 0
        self._line = 1

    def take(self, event: yaml.Event) -> None:
        self._line = event.start_mark.line + 1 if event.start_mark else self._line
        if getattr(event, "tag", None) not in _TAGS:
            self._refuse("syntax", "YAML tags are not supported.", 'Put quotes around text that starts with "!".')
        top = self._open[-1] if self._open else None
        if isinstance(event, yaml.CollectionEndEvent):
            done = self._open.pop()
            if done.anchor:
                size = (self._values - done.values_before, self._characters - done.characters_before)
                self._anchors[done.anchor] = (done.value, *size)
            self._put(done.value)
        elif not isinstance(event, yaml.NodeEvent):
            return
        elif top and isinstance(top.value, dict) and top.key is None:
            self._key(top, event)
        elif top is None and self._values:
            if not (isinstance(event, yaml.ScalarEvent) and event.value == ""):
                self._refuse("syntax", "The file holds more than one document.", 'Remove what follows "---".')
        else:
            self._value(event)

    def _key(self, top: _Open, event: yaml.NodeEvent) -> None:
        if not isinstance(event, yaml.ScalarEvent):
            self._refuse("syntax", "A key must be text.", 'Put quotes around a value that starts with "{{".')
        top.key, top.merging = self._checked(event.value), event.value == "<<" and event.implicit[0]
        self._count(0, len(event.value))
        path = (*top.path, event.value)
        if top.key in top.value and top.key not in top.merged:
            message = f"{shown(top.key)} is given twice; the first is on line {self.document.line(path)}."
            self.document.problems.append(
                Problem("duplicate-key", show(path), message, "Remove or rename one of them.", self._line)
            )
        top.merged.discard(event.value)
        self.document.lines[path] = self._line

    def _value(self, event: yaml.NodeEvent) -> None:
        path = self._path()
        self.document.lines.setdefault(path, self._line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                hint = 'Define the anchor in full before it is used, or put quotes around text that starts with "*".'
                self._refuse("syntax", f"The alias *{event.anchor} refers to nothing.", hint)
            value, *size = self._anchors[event.anchor]
            self._count(*size)
            self._put(self._checked(value))
        elif isinstance(event, yaml.ScalarEvent):
            self._count(1, len(event.value))
            value = self._checked(self._scalar(event.value) if event.implicit[0] and not event.tag else event.value)
            if event.anchor:
                self._anchors[event.anchor] = (value, 1, len(event.value))
            self._put(value)
        else:
            if len(self._open) >= MAX_DEPTH:
                _refuse("too-deep", _TOO_DEEP, "Flatten it.", self._line, path[:4])
            empty: Json = {} if isinstance(event, yaml.MappingStartEvent) else []
            self._open.append(_Open(empty, path, event.anchor, self._values, self._characters))
            self._count(1, 0)

    def _put(self, value: Json) -> None:
        if not self._open:
            self.document.data = value
            return
        top = self._open[-1]
        if isinstance(top.value, list):
            top.value.append(value)
        elif top.merging:
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    self._refuse("syntax", '"<<" merges objects only.', 'Put quotes around "<<" to use it as a key.')
                top.merged |= source.keys() - top.value.keys()
                top.value.update({key: item for key, item in source.items() if key not in top.value})
        else:
            top.value[top.key] = value
        top.key = None

    def _scalar(self, text: str) -> Json:
        if text in _WORDS:
            return _WORDS[text]
        if _INTEGER.fullmatch(text):
            return int(text, 0) if len(text) < 4000 else float("inf")
        if _NOT_FINITE.fullmatch(text):
            return float("inf")
        return float(text) if _FLOAT.fullmatch(text) else text

    def _checked(self, value: Json) -> Json:
        if reason := flaw(value):
            self._refuse("invalid-value", f"The value {reason}.", "Correct it, or put it in quotes if it is text.")
        return value

    def _count(self, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            message = (
                f"With its aliases expanded, the file holds more than {MAX_VALUES:,} values "
                f"or {MAX_BYTES // 10**6} MB of text."
            )
            self._refuse("too-large", message, "Use fewer nested aliases, and pass bulky data as a file input.")

    def _path(self) -> Path:
        if not self._open:
            return ()
        top = self._open[-1]
        if isinstance(top.value, list):
            return (*top.path, len(top.value))
        return top.path if top.key is None else (*top.path, top.key)

    def _refuse(self, code: str, message: str, hint: str) -> NoReturn:
        _refuse(code, message, hint, self._line, self._path())
