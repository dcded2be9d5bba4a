import pytest

from perdure import BlockError

COLUMNS = {"date": "date", "who": "string", "amount": "number", "paid": "boolean"}
CLEAN = 'date,who,amount,paid\n2026-11-02,Zoë,42.5,yes\n2026-11-13,"B, C",1234.5,no\n'
ROWS = [
    {"date": "2026-11-02", "who": "Zoë", "amount": 42.5, "paid": True},
    {"date": "2026-11-13", "who": "B, C", "amount": 1234.5, "paid": False},
]


async def table(run, content, **options):
    run.files["f"] = content if isinstance(content, bytes) else content.encode()
    return (await run("csv.read", file={"file": "f", "name": "costs.csv"}, **options))["rows"]


SAME = {
    "clean": CLEAN,
    "mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "German Excel": "sep=;\nDate;Who ;AMOUNT;Paid;\n02.11.2026;Zoë;42,50;yes;\n13.11.2026;B, C;1.234,50;no;\n;;;;\n",
    "title and empty rows": "Costs, November\n\n" + CLEAN.replace("yes\n", "yes\n\n  \n"),
    "tabs and other columns": "paid\tnote\tamount\twho\tdate\nTRUE\tx\t42.5\tZoe\u0308\t11/2/2026\n0\t\t1,234.5\tB, C\t11/13/2026",
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
async def test_a_file_reads_the_same_however_it_was_saved(run, content):
    assert await table(run, content, columns=COLUMNS) == ROWS


async def test_without_columns_every_cell_stays_text(run):
    rows = await table(run, 'Export\n\nzip;note\n00501;"=1+1\nnext"\n7;\n')

    assert rows == [{"zip": "00501", "note": "=1+1\nnext"}, {"zip": "7", "note": ""}]


async def test_what_is_ambiguous_takes_an_option(run):
    content, columns = "when;sum;tip\n01/02/2026;1,234;\n", {"when": "date", "sum": "number", "tip": "number?"}

    assert await table(run, content, columns=columns, decimal=",", date_order="dmy") == [
        {"when": "2026-02-01", "sum": 1.234, "tip": None}
    ]
    assert await table(run, "имя\nЖенечка".encode("cp1251"), encoding="cp1251") == [{"имя": "Женечка"}]


REFUSED = [
    (
        CLEAN.replace("42.5", '"1,234"').replace("1234.5", "7"),
        'line 2, column amount: "1,234" can be read as 1.234 or 1234. Set decimal',
    ),
    (CLEAN.replace("2026-11-02", "01/02/2026"), "can be read as 2026-01-02 or 2026-02-01. Set date_order"),
    (CLEAN.replace("42.5", "NaN"), 'line 2, column amount: "NaN" is not a plain number'),
    (CLEAN.replace("42.5", ""), "line 2 has no amount"),
    (CLEAN.replace("42.5", "42,5"), "line 2 has 5 cells, but the header has 4"),
    (CLEAN + "Total,,1277,\n", 'line 4, column date: "Total" is not a date'),
    (CLEAN.replace("amount", "sum"), "there is no column amount"),
    (CLEAN.replace("paid", "paid,Amount"), "has the column amount twice"),
    (CLEAN.replace('C"', "C"), "a quote that opens on line 3 is never closed"),
    (CLEAN.replace("Zoë", "Женечка").encode("cp1251"), "Set encoding"),
    (b"PK\x03\x04", "Save it as CSV"),
    ("", "it is empty"),
]


@pytest.mark.parametrize(("content", "cause"), REFUSED, ids=range(len(REFUSED)))
async def test_what_cannot_be_read_names_file_line_and_cause(run, content, cause):
    with pytest.raises(BlockError, match=r"^costs\.csv: ") as failure:
        await table(run, content, columns=COLUMNS)

    assert cause in failure.value.message
