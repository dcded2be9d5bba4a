from tests.support.agents import agent, calls, results


def test_mcp_servers_offer_all_their_tools_or_one(ada, model, host):
    tools = "all: {block: mcp.call, with: {url: $url}}, plus: {block: mcp.call, with: {url: $url, tool: add, arguments: {a: 40}}}"
    model.script(calls(("all_add", {"a": 1, "b": 2}), ("plus", {"a": 0, "b": 2}), ("all_add", {"a": "x"})), "Done.")
    ada.run(agent(tools, url=host().url))
    offered = {tool.name: tool.schema for tool in model.requests[0].tools}

    assert (list(offered["all_add"]["properties"]), list(offered["plus"]["properties"])) == (["a", "b"], ["b"])
    first, second, third = results(model.requests[1])
    assert ("3" in first, "42" in second, "was not run" in third) == (True, True, True)
