import re
from types import SimpleNamespace

from perdure import Credential
from perdure.blocks.registry import Registry
from tests.docs import block_reference
from tests.support.stack import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_block_reference_is_current():
    assert block_reference.PAGE.read_text() == block_reference.page(), "Run: python -m tests.docs.block_reference"


def test_the_graphs_in_the_docs_work(ada):
    totals, trip = (text.encode() for text in examples("docs/graphs.md", "yaml"))

    assert ada.run(totals)["outputs"] == {"totals": [60, 13.5]}
    assert ada.post("/graphs", trip)["warnings"] == []
    assert (
        ada.run(examples("docs/agents.md", "yaml")[0].encode(), {"ticket": "", "order": ""}, dry_run=True)["status"]
        == "completed"
    )
    assert examples("README.md", "yaml")[0] in (ROOT / "examples/refund.yaml").read_text()


async def test_the_block_in_the_docs_works(run, standin):
    names, registry = {"__name__": __name__}, Registry()
    exec(examples("docs/writing-blocks.md", "python")[0], names)
    registry.add(SimpleNamespace(block=names["FindProducts"]))
    standin.on("/search", [{"name": "Mug", "price": 4}])

    result = await run(
        registry.blocks["catalogue.find"], credential=Credential("c", "catalogue", "key", standin.url), query="mug"
    )

    assert result == {"product": {"name": "Mug", "price": 4}, "count": 1}


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (
                page,
                target,
                anchor,
            )
