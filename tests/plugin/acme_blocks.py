"""A plugin, as a user would write one. The tests' server finds it by its entry point."""

import asyncio
from typing import Any

from pydantic import BaseModel, Field

from perdure import Block, BlockInput, BlockOutput, CallAgain, ProviderBuilder, Stream


class SearchClient:
    def __init__(self, credential, http):
        self.key, self.http = credential.api_key, http

    async def hits(self, url, query):
        response = await self.http.get(url, params={"q": query}, headers={"X-Key": self.key})
        return response.raise_for_status().json()


websearch = (
    ProviderBuilder("websearch").with_api_key("WEBSEARCH_API_KEY").with_base_cost(credits=2).with_client(SearchClient)
).build()


class Hit(BaseModel):
    title: str


class Search(Block, id="acme.search", provider=websearch, effect="repeatable"):
    """Search, and emit one hit for each result."""

    class Input(BlockInput):
        url: str
        query: str
        limit: int = Field(default=5, ge=1, le=20)

    class Output(BlockOutput):
        hit: Stream[Hit]
        count: int

    async def run(self, args, ctx):
        titles = await ctx.client.hits(args.url, args.query)
        for title in titles:
            yield "hit", Hit(title=title) if isinstance(title, str) else {"title": title}
        yield "count", len(titles)


class Buy(Block, id="acme.buy", effect="repeatable", cost=10):
    """Holds 10 credits, and costs what the server answers."""

    class Input(BlockInput):
        url: str
        item: Any = None

    class Output(BlockOutput):
        paid: float

    async def run(self, args, ctx):
        response = await ctx.http.post(args.url, json=args.item, headers={"Idempotency-Key": ctx.idempotency_key})
        ctx.charge(paid := response.raise_for_status().json())
        yield "paid", paid


class Poll(Block, id="acme.poll", effect="once"):
    """Starts a job, then asks after it until it is ready."""

    class Input(BlockInput):
        url: str

    class Output(BlockOutput):
        result: Any

    async def run(self, args, ctx):
        job = ctx.memo if ctx.resumed else (await ctx.http.post(f"{args.url}/jobs")).json()
        if (result := (await ctx.http.get(f"{args.url}/result", params={"job": job})).json()) is None:
            raise CallAgain(0.05, job)
        yield "result", result


class Hang(Block, id="acme.hang", effect="repeatable"):
    """Never returns."""

    async def run(self, args, ctx):
        await asyncio.Event().wait()
        yield
