"""Lists come a page at a time, keyed on their sort order, so that a page costs the same however deep it lies."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json
from sqlalchemy import literal, tuple_
from sqlmodel.sql.expression import SelectOfScalar

from perdure.errors import Invalid
from perdure.store.database import Session

_Row = TypeVar("_Row")


@dataclass(frozen=True)
class Paging:
    limit: int = 100
    cursor: str | None = None


@dataclass(frozen=True)
class Page(Generic[_Row]):
    items: Sequence[_Row]
    next_cursor: str | None


async def page(
    session: Session, query: SelectOfScalar[_Row], paging: Paging, *keys: Any, descending: bool = False
) -> Page[_Row]:
    if paging.cursor:
        try:
            raw = json.loads(base64.urlsafe_b64decode(paging.cursor))
            if any(b"\0" in str(part).encode() or (isinstance(part, int) and abs(part) >= 2**63) for part in raw):
                raise ValueError
            last = tuple_(*(literal(_typed(key, part), key.type) for key, part in zip(keys, raw, strict=True)))
        except (ValueError, TypeError):
            raise Invalid("The cursor is not one that this list gave. Start again without it.") from None
        query = query.where(tuple_(*keys) < last if descending else tuple_(*keys) > last)
    query = query.order_by(*(key.desc() if descending else key for key in keys)).limit(paging.limit + 1)
    rows = (await session.exec(query)).all()
    if len(rows) <= paging.limit:
        return Page(rows, None)
    cursor = to_json([getattr(rows[paging.limit - 1], key.key) for key in keys])
    return Page(rows[: paging.limit], base64.urlsafe_b64encode(cursor).decode())


def _typed(key: Any, part: object) -> object:
    return TypeAdapter(key.class_.model_fields[key.key].annotation).validate_python(part)
