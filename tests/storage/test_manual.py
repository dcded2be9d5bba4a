from tests.docs.test_docs import examples
from tests.storage.test_files import put


def test_the_graphs_in_the_manual_work(ada):
    [keep], [notes] = ([text.encode() for text in examples(f"docs/{page}.md", "yaml")] for page in ("files", "memory"))

    assert ada.run(keep, {"table": put(ada, "t.csv", b"a,b")})["outputs"] == {"start": "a,b"}
    first, second, third = (ada.run(notes, {"note": note})["outputs"] for note in ("Buy tea", "Brew tea", "Buy tea"))
    assert (first, second["similar"][0]["text"], third) == ({"similar": []}, "Buy tea", {"repeated": "Buy tea"})
