import base64

import pytest

from perdure import BlockError
from tests.support.stack import graph

TEXT = "Zoë paid\0 €5\r\nfor the café’s 🍵\n"
NOT_PATHS = ["", ".", "..", "../a", "a/../../b", "a/./b", "/etc/passwd", "a//b", "a/", "..\\a", "C:/a", "a/.. /b", "a\0", "a\nb", "a\u202egpj.exe", "a" * 501]  # fmt: skip


async def stored(run, content):
    await run("files.write", path="a.txt", base64=base64.encodebytes(content).decode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
async def test_text_is_read_whole_in_pieces_whatever_its_encoding(run, encoding):
    text = TEXT.replace("🍵", "tea") if encoding == "cp1252" else TEXT
    await stored(run, text.encode(encoding))

    pieces = [await run("files.read", path="a.txt", limit=7)]
    while "next" in pieces[-1]:
        pieces.append(await run("files.read", file=pieces[0]["file"], limit=7, offset=pieces[-1]["next"]))

    assert "".join(piece["text"] for piece in pieces) == text
    assert {piece["length"] for piece in pieces} == {len(text)}


async def test_an_empty_file_and_an_offset_past_the_end_give_no_characters(run):
    for content in (b"", b"ab"):
        await stored(run, content)
        assert (await run("files.read", path="a.txt", offset=5))["text"] == ""


async def test_an_encoding_that_cannot_be_told_is_asked_for(run):
    await stored(run, "Привет, мир".encode("cp1251"))

    with pytest.raises(BlockError, match="Set encoding"):
        await run("files.read", path="a.txt")
    assert (await run("files.read", path="a.txt", encoding="cp1251"))["text"] == "Привет, мир"


@pytest.mark.parametrize("content", [b"\x89PNG\r\n\x1a\n", b"%PDF-1.7 plain", b"PK\x03\x04abc", bytes(range(256))])
async def test_a_file_that_is_not_text_gives_its_reference_alone(run, content):
    await stored(run, content)

    assert list(await run("files.read", path="a.txt")) == ["file"]


@pytest.mark.parametrize("path", NOT_PATHS)
async def test_no_block_takes_a_path_that_leads_elsewhere(run, path):
    for block, rest in (("files.read", {}), ("files.write", {"text": "x"}), ("files.delete", {})):
        with pytest.raises(BlockError) as refusal:
            await run(block, path=path, **rest)
        assert refusal.value.code == "invalid-input"


@pytest.mark.parametrize("given", [{}, {"text": "a", "base64": "YQ=="}, {"base64": "plain text!"}, {"base64": "é"}])
async def test_a_write_needs_its_content_once(run, given):
    with pytest.raises(BlockError, match="base64"):
        await run("files.write", path="a", **given)


def test_a_graph_writes_lists_reads_and_deletes(ada):
    document = graph("""
        inputs: {table: file}
        nodes:
          keep: {block: files.write, with: {path: "in_/Zoe\\u0308.csv"}, from: {file: inputs.table}}
          other: {block: files.write, with: {path: inx/b.txt, text: ""}}
          more: {block: files.write, with: {path: in_/c.txt, text: c}}
          again: {block: files.write, with: {path: in_/c.txt, text: d, overwrite: false}, after: [more]}
          list: {block: files.list, with: {prefix: in_/, limit: 1}, after: [keep, other, again.error]}
          rest: {block: files.list, with: {prefix: in_/}, from: {after: list.next}}
          gone: {block: files.delete, with: {path: ./in_/c.txt}, after: [rest]}
          read: {block: files.read, from: {file: rest.files.0}, after: [gone]}
          rows: {block: csv.read, from: {file: list.files.0}}
        outputs: {first: list.next, rest: rest.files, text: read.text, rows: rows.rows, gone: gone.deleted, again: again.error.code}
    """)

    run = ada.run(document, {"table": {"name": "t.csv", "base64": base64.b64encode(b"a,b\n1,2").decode()}})

    assert [file["path"] for file in run["outputs"].pop("rest")] == ["in_/c.txt"]
    assert run["outputs"] == {"first": "in_/Zoë.csv", "text": "c", "rows": [{"a": "1", "b": "2"}], "gone": True, "again": "file-exists"}  # fmt: skip
