"""A run's file inputs, each given as `{name, base64}`, as a workspace file's `{path}`, or by reference."""

import asyncio
import base64
from collections.abc import Mapping
from uuid import UUID

from sqlalchemy import func
from sqlmodel import select

from perdure.errors import Invalid, Problem
from perdure.graph.paths import show
from perdure.graph.plan import INPUTS, Input
from perdure.graph.values import Json
from perdure.services.platform import Platform
from perdure.services.storage import files
from perdure.store import contents
from perdure.store.contents import Staged
from perdure.store.database import Session
from perdure.store.tables import Blob, NamedFile


class FileInputs:
    def __init__(self, platform: Platform, workspace: UUID, run: UUID, declared: Mapping[str, Input]) -> None:
        self._platform, self._workspace, self._run = platform, workspace, run
        self._names = [name for name, spec in declared.items() if spec.type == "file"]
        self._staged: dict[str, Staged] = {}

    def named(self, given: dict[str, Json]) -> dict[str, Json]:
        """With each `{path}` in the shape of a reference, which `store` fills in."""
        paths = {name: value for name in self._names if isinstance(value := given.get(name), dict) and _by_path(value)}
        return given | {name: {"name": "", **value, "file": None} for name, value in paths.items()}

    async def stage(self, inputs: dict[str, Json]) -> None:
        """The slow part, for which no transaction should wait."""
        for name in self._names:
            if "base64" in (inputs[name] or ()):
                try:
                    content = await asyncio.to_thread(base64.b64decode, inputs[name]["base64"], validate=True)
                    self._staged[name] = await self._platform.contents.stage(self._workspace, content)
                except (TypeError, ValueError):
                    raise _refused(name, "It is not valid base64.") from None
                except Invalid as error:
                    raise _refused(name, error.message) from None

    async def store(self, session: Session, inputs: dict[str, Json]) -> None:
        """Leaves a reference in each input, which works until the run ends."""
        for name in self._names:
            if (value := inputs[name]) is None:
                continue
            if staged := self._staged.get(name):
                await files.RunFiles(self._platform, self._workspace, self._run).keep(session, staged)
                inputs[name] = {"file": staged.ref, "name": value["name"], "size": staged.size}
            else:
                try:
                    inputs[name] = await self._found(session, value)
                except Invalid as error:
                    raise _refused(name, error.message) from None

    async def _found(self, session: Session, value: dict[str, Json]) -> dict[str, Json]:
        await contents.lock(session, self._workspace)
        ref, name, size = str(value["file"]), value["name"], None
        if _by_path(value):
            if (row := await session.get(NamedFile, (self._workspace, files.checked(value["path"])))) is None:
                raise Invalid(f'The workspace has no file "{value["path"]}". `perdure file list` gives the paths.')
            ref, name = row.ref, name or files.view(row).name
        if contents.is_ref(ref):
            if (size := await contents.size_of(session, self._workspace, ref)) is not None:
                await contents.lend(session, self._workspace, self._run, [ref])
            else:
                older = select(func.length(Blob.content)).where(Blob.workspace_id == self._workspace, Blob.ref == ref)
                size = (await session.exec(older)).first()
        if size is None:
            raise Invalid("It is not stored in this workspace, or has been deleted.")
        return {"file": ref, "name": name, "size": size}


def _by_path(value: dict[str, Json]) -> bool:
    return isinstance(value.get("path"), str) and value.get("file") is None and "base64" not in value


def _refused(name: str, reason: str) -> Invalid:
    message = f'The file in the input "{name}" cannot be used. {reason}'
    return Invalid(message, problems=[Problem("invalid-value", show((INPUTS, name)), message, "Give another file.")])
