import pytest

from perdure.testing import Answer
from tests.support.agents import calls
from tests.support.stack import ROOT


@pytest.fixture
def example(ada, model):
    ada.put("/credentials/openai", {"provider": "openai", "api_key": "sk-model-key", "base_url": model.url})
    return lambda name, **inputs: ada.run((ROOT / f"examples/{name}.yaml").read_bytes(), inputs)


def test_the_researcher_searches_reads_and_names_its_sources(example, model, standin):
    wiki = standin.on(
        "/w/api.php",
        {"query": {"search": [{"title": "Sky"}]}},
        {"query": {"pages": [{"title": "Sky", "extract": "Blue."}]}},
    )
    model.script(
        calls(("search", {"query": {"srsearch": "sky"}})), calls(("read", {"query": {"titles": "Sky"}})), "Scattering."
    )
    run = example("research", question="Why?", wiki=wiki)

    assert run["outputs"] == {"answer": "Scattering.", "sources": ["Sky"]}
    assert [(call.query["action"], call.query.get("titles")) for call in standin.calls()] == [
        (["query"], None),
        (["query"], ["Sky"]),
    ]


def test_the_digest_stays_within_its_budget_and_takes_up_the_rest_the_next_night(ada, example, model, standin):
    feed = standin.on("/feed.json", {"items": [{"id": f"item-{n}", "content_text": "News."} for n in range(12)]})
    ada.put("/prices", {"model": "openai/gpt-5-mini", "input": 0, "output": 10})
    model.script(Answer("A note.", tokens=(100, 990)))
    first, second, third = (example("digest", feed=feed) for _ in range(3))

    assert [(run["status"], run["cost"] <= 10, "digest" in run["outputs"]) for run in (first, second)] == [
        ("completed", True, True)
    ] * 2
    assert (len(first["outputs"]["left_out"]) > 0, second["outputs"]["left_out"], len(model.requests)) == (True, [], 14)
    assert (third["outputs"], third["cost"]) == ({"left_out": []}, 0)
