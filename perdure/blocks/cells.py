"""Turns a column of cells, as people type them, into typed values. What is ambiguous is refused, never guessed.
Text that we write never becomes a formula."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from datetime import date, datetime
from decimal import Decimal

from perdure.graph.values import Json

_TRUTH = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d{{1,3}})?"
    )
    for mark, group in ((".", ","), (",", "."))
}
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d{1,2})\2(\d{1,2})(?:[ T]00:00(?::00)?)?")
_YEAR_LAST = re.compile(r"(\d{1,2})([-/.])(\d{1,2})\2(\d{4})")
_FORMULA = re.compile(r"""(?:^|[;\t\r\n])(?=[^\S\t\r\n]*(?:"[\s"]{0,20})?[-=+@＝＋－＠])""")


class CellError(ValueError):
    """The end of a sentence that starts with the cell."""


def reader(kind: str, column: Iterable[str], *, decimal: str | None, date_order: str | None) -> Callable[[str], Json]:
    """The function that reads this column's cells. A cell that can be read only one way decides for the others."""
    if kind == "string":
        return str
    if kind == "boolean":
        return _boolean
    read, ways, chosen, option = (
        (_date, ("dmy", "mdy"), date_order, "date_order: dmy or mdy")
        if kind == "date"
        else (_number, (".", ","), decimal, 'decimal: "." or ","')
    )
    if chosen is None:
        proven = {fits[0] for cell in set(column) if len(fits := [w for w in ways if read(cell, w) is not None]) == 1}
        chosen = proven.pop() if len(proven) == 1 else None

    def typed(cell: str) -> Json:
        readings = {read(cell, way) for way in ([chosen] if chosen else ways)} - {None}
        if len(readings) > 1:
            raise CellError(f"can be read as {' or '.join(sorted(map(str, readings)))}. Set {option}")
        if not readings or (kind == "integer" and not isinstance(next(iter(readings)), int)):
            example = {"date": "a date such as 2026-01-31", "integer": "a whole number"}.get(kind, "a plain number")
            raise CellError(f"is not {example}")
        return readings.pop()

    return typed


def _boolean(cell: str) -> bool:
    if cell.casefold() not in _TRUTH:
        raise CellError("is not yes, no, true, false, 1 or 0")
    return _TRUTH[cell.casefold()]


def _number(cell: str, mark: str) -> Json:
    text = unicodedata.normalize("NFKC", cell).replace("−", "-") if not re.search("[²³¹⁰-₟¼-¾]", cell) else ""
    if len(text) > 100 or not _NUMBER[mark].fullmatch(text):
        return None
    exact = Decimal(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(mark, "."))
    if not math.isfinite(exact):
        return None
    return int(exact) if exact == exact.to_integral_value() else float(exact)


def _date(cell: str, order: str) -> Json:
    try:
        if found := _YEAR_FIRST.fullmatch(cell):
            return date(int(found[1]), int(found[3]), int(found[4])).isoformat()
        if found := _YEAR_LAST.fullmatch(cell):
            # No country writes the month first with dots.
            day, month = (found[1], found[3]) if order == "dmy" or found[2] == "." else (found[3], found[1])
            return date(int(found[4]), int(month), int(day)).isoformat()
    except ValueError:
        return None
    for pattern in ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"):
        try:
            return datetime.strptime(cell, pattern).date().isoformat()
        except ValueError:
            continue
    return None


def as_text(cell: str) -> str:
    """The cell with an apostrophe wherever a spreadsheet could see a formula begin.

    That is at its start, and after a semicolon, tab or line break, where some split a line whatever its quotes.
    """
    return _FORMULA.sub(r"\g<0>'", cell)
