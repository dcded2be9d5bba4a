import hashlib

from perdure.blocks.confined import Confined
from perdure.blocks.context import Context, World
from perdure.blocks.network import Network
from perdure.blocks.registry import installed
from perdure.blocks.runner import Attempt, fill_templates
from perdure.blocks.storage import File, WorkspaceFile


class BenchFiles:
    """Files for a block that runs without a stack: `contents` by reference, and `paths` to references."""

    def __init__(self, contents):
        self.contents, self.paths = contents, {}

    async def attach(self, name, content):
        self.contents[ref := hashlib.sha256(content).hexdigest()] = content
        return File(file=ref, name=name, size=len(content))

    async def find(self, path):
        if ref := self.paths.get(path):
            name, size = path.rpartition("/")[2], len(self.contents[ref])
            return WorkspaceFile(file=ref, name=name, size=size, path=path, updated_at="2026-01-01T00:00:00+00:00")
        return None

    async def listing(self, prefix, after, limit):
        return [await self.find(path) for path in sorted(self.paths) if path.startswith(prefix) and path > after][
            :limit
        ]

    async def put(self, once, path, content, overwrite):
        file = await self.attach(path.rpartition("/")[2], content)
        self.paths[path] = file.file
        return file

    async def delete(self, once, path):
        return self.paths.pop(path, None) is not None


class Bench:
    """Runs one attempt of a block as a worker would, without a run around it."""

    def __init__(self):
        self.files, self.network, self.confined = {}, Network(["127.0.0.1"]), Confined()
        self.workspace = BenchFiles(self.files)

    async def __call__(self, block, /, *, credential=None, wired=(), **inputs):
        block = installed().blocks[block] if isinstance(block, str) else block
        world = World(self.network, self.confined, self._read, self._price, files=self.workspace)
        self.attempt = Attempt(block, await fill_templates(block, inputs, set(wired), world), Context(world, "key-1"))
        if credential:
            self.attempt.sign_in(credential)
        return dict(await self.attempt.run(60))

    async def _read(self, ref):
        return self.files.get(ref)

    async def _price(self, model):
        return None
