from tests.support.agents import agent, calls


def test_s14_a_run_keeps_the_tools_that_it_recorded_on_a_build_with_others(stack, ada, model, standin, changed_build):
    model.script(calls(("post", {})), "Done.")
    document = agent(
        "post: {block: http.request, with: {method: POST, url: $url}, approval: true}", url=standin.on("/", "ok")
    )
    old = ada.run(document)
    build = changed_build(
        "blocks/catalog/http.py",
        "        body: Any = Field(\n",
        "        trace: bool = False\n        body: Any = Field(\n",
        stack.env,
    )
    with stack.replaced_server(**build):
        ada.decide(ada.pending(old)[0])
        ada.ended(old)
        document["nodes"]["add"] = {"block": "math.calculate"}
        document["nodes"]["clerk"]["tools"].append("add")
        ada.run(document)

    before, after, new = (request.tools for request in model.requests)
    assert (after, [tool.name for tool in new], "trace" in new[0].schema["properties"]) == (
        before,
        ["post", "add"],
        True,
    )
