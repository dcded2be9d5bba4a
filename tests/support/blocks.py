from perdure.blocks.confined import Confined
from perdure.blocks.context import Context, World
from perdure.blocks.network import Network
from perdure.blocks.registry import installed
from perdure.blocks.runner import Attempt, fill_templates


class Bench:
    """Runs one attempt of a block as a worker would, without a run around it."""

    def __init__(self):
        self.files, self.network, self.confined = {}, Network(["127.0.0.1"]), Confined()

    async def __call__(self, block, /, *, credential=None, wired=(), **inputs):
        block = installed().blocks[block] if isinstance(block, str) else block
        world = World(self.network, self.confined, self._read, self._price)
        self.attempt = Attempt(block, await fill_templates(block, inputs, set(wired), world), Context(world, "key-1"))
        if credential:
            self.attempt.sign_in(credential)
        return dict(await self.attempt.run(60))

    async def _read(self, ref):
        return self.files.get(ref)

    async def _price(self, model):
        return None
