from contextlib import contextmanager

from perdure.testing import Answer, ModelServer
from tests.support.stack import graph


def agent(tools="", more="", outputs="", node="", **inputs):
    """A graph with the agent `clerk`, whose tools are all the nodes in `tools`. `url` fills in `$url`."""
    url = inputs.pop("url", None)
    nodes = graph(f"nodes: {{{tools}}}", url=url)["nodes"]
    given = {"model": "compatible/m", "prompt": "Do the job.", "max_tokens": 50, **inputs}
    clerk = {"block": "ai.agent", "with": given, "tools": list(nodes), "retry": {"delay": "10ms"}}
    document = graph(f"outputs: {{text: clerk.text, {outputs}}}\n{more}", url=url)
    clerk |= graph(f"node: {{{node}}}")["node"]
    return document | {"nodes": {"clerk": clerk, **nodes, **document.get("nodes", {})}}


def calls(*pairs, **options):
    return Answer(calls=pairs, **options)


def results(request):
    """The texts of the results at the end of a request, in the order of their calls."""
    last = max(index for index, message in enumerate(request.messages) if message.calls)
    texts = {message.call_id: message.text for message in request.messages[last:] if message.role == "tool"}
    return [texts[call.id] for call in request.messages[last].calls]


def transcript(user, run, step="clerk:1"):
    return list(user.items(f"/runs/{run['id']}/steps/{step}/transcript"))


@contextmanager
def model_for(user):
    """Serves `compatible/m`, at 1 credit for 100 tokens in and 10 tokens out, and the models of anthropic."""
    with ModelServer() as server:
        for provider in ("compatible", "anthropic"):
            user.put(
                f"/credentials/{provider}", {"provider": provider, "api_key": "sk-model-key", "base_url": server.url}
            )
        user.put("/prices", {"model": "compatible/m", "input": 100, "output": 1000})
        yield server
