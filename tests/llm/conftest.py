import pytest

from perdure import Context, Credential
from perdure.blocks import models
from perdure.blocks.context import World
from perdure.llm.exchange import Message, Request

MODELS = {"chat": "openai/gpt-5-mini", "responses": "openai/gpt-5-mini", "messages": "anthropic/claude-haiku-4-5"}


class Talk:
    """Converses with a server, each time as a new attempt would."""

    def __init__(self, bench, url):
        self.bench, self.url, self.protocol, self.stream, self.price = bench, url, "chat", True, None

    def context(self):
        async def own_price(model):
            return self.price

        self.ctx, self.shown = Context(World(self.bench.network, self.bench.confined, None, own_price), "key"), []
        self.ctx.credential = Credential("c", "p", "model-key", self.url)
        self.ctx._listener = lambda text, kind: self.shown.append((kind, text))
        return self.ctx

    def request(self, *messages, **options):
        api = "responses" if self.protocol == "responses" else None
        messages = [Message("user", m) if isinstance(m, str) else m for m in messages or ["Go"]]
        return Request(
            **{"model": MODELS[self.protocol], "api": api, "stream": self.stream} | options, messages=messages
        )

    async def __call__(self, *messages, **options):
        return await models.converse(self.request(*messages, **options), self.context())

    @property
    def meter(self):
        return self.ctx._meter


@pytest.fixture
def talk(run, model_server):
    return Talk(run, model_server.url)


@pytest.fixture(params=MODELS)
def streamed(request, talk):
    talk.protocol = request.param
    return talk


@pytest.fixture(params=[True, False], ids=["streamed", "whole"])
def each(request, streamed):
    streamed.stream = request.param
    return streamed
