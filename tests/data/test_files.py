"""Files as people save them give the clean file's result, and broken ones give a message."""

import csv
import gzip
import io
import json
import pickle
import sys
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ponder.core.errors import PonderError
from ponder.data import load_problems

ROWS = [
    {"question": 'Zoë says "add 20, then 5".\nWhat is it?', "answer": "025"},
    {"question": "Half of five; exactly?", "answer": "2.5"},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def table(rows=ROWS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def parquet(data):
    file = io.BytesIO()
    pq.write_table(data, file)
    return file.getvalue()


def essence(source, **options):
    return [(problem.id, problem.messages, problem.gold) for problem in load_problems(source, **options)]


SAME = {
    "plain.csv": table(),
    "plain.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "mark.csv": "\ufeff" + table(quoting=csv.QUOTE_ALL),
    "windows.csv": table(lineterminator="\n").replace("\n", "\r\n"),
    "old-mac.csv": table(lineterminator="\n").replace("\n", "\r"),
    "CAPITALS.CSV": table(header=(" Question", "Final Answer ")),
    "title.csv": "Week 3, sums; easy\n,\n\n" + table(),
    "empty-rows.csv": table(lineterminator=",,\n\n,,\n"),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "fenced.csv": f"```csv\n{table()}```\n",
    "indexed.csv": table([{"": n} | row for n, row in enumerate(ROWS)], ("", "question", "answer")),
    "short-rows.csv": table(header=("question", "answer", "note")),
    "no-suffix": table(),
    "packed.csv.gz": gzip.compress(table().encode()),
    "packed-unawares.jsonl": gzip.compress(LINES.encode()),
    "unpacked.jsonl.gz": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "joined.jsonl": "".join("\ufeff" + line for line in LINES.splitlines(keepends=True)),
    "commas.jsonl": LINES.replace("}\n", "},\n"),
    "comment.jsonl": f"// week 3\n{LINES}",
    "empty-rows.jsonl": f'{{}}\n{LINES}null\n{{"question": "", "answer": null}}',
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=2)}\n```",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "wrapped-indented.json": json.dumps({"data": ROWS}, indent=2),
    "plain.parquet": parquet(pa.Table.from_pylist(ROWS)),
    "packed.parquet.gz": gzip.compress(parquet(pa.Table.from_pylist(ROWS))),
}


@pytest.mark.parametrize("name", SAME)
def test_a_variant_gives_the_clean_result(write, name):
    clean = essence(write(LINES))
    assert [gold for _, _, gold in clean] == ["025", "2.5"]
    assert essence(write(SAME[name], name)) == clean


BROKEN = {
    "empty.jsonl": ("", "no rows"),
    "empty.csv": ("", "no rows"),
    "empty.json": ("[]", "no rows"),
    "header-only.csv": ("question,answer\n", "no rows"),
    "latin.csv": (table().encode("cp1252"), "not UTF-8"),
    "wide.csv": (table().encode("utf-16"), "not UTF-8"),
    "book.xlsx": (b"PK\x03\x04...", "Save the sheet as CSV"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], "damaged or cut short"),
    "cut.parquet": (SAME["plain.parquet"][:-20], "not a readable Parquet"),
    "cut.json": (json.dumps(ROWS, indent=2)[:-2], "unfinished at line 9"),
    "cut.jsonl": (LINES[:-9], "line 2: not valid JSON"),
    "twice.csv": ("question,answer,answer\nq,1,2\n", "names 'answer' twice"),
    "twice-by-case.csv": ("question,answer,Answer\nq,1,2\n", "both 'answer' and 'Answer'"),
    "twice.jsonl": ('{"question": "q", "answer": 1, "answer": 2}', "line 1: the key 'answer' appears twice"),
    "long-row.csv": ('question,answer\n"a\nb",1\nAdd 1, 2,3\n', "line 4: the header has 2 cells and .* 3"),
    "short-row.csv": ("question,answer,note\nq\n", "line 2: the header has 3 cells and this row has 1"),
    "open-quote.csv": ('question,answer\nq,1\n"q,2\nq,3\n', "line 3 has a cell that opens with a quot"),
    "decimal-comma.csv": ("question;answer\nHalf of 5?;2,5\n", "line 2: .* decimal comma"),
    "totals.csv": ("question,answer\nq,1\nTotal,1\n", "line 3: .* totals"),
    "latex.jsonl": ('{"question": "\\sqrt 4", "answer": 2}', "each backslash twice"),
    "deep.json": ("[" * 100_000, "nested more than"),
    "deep.jsonl": ('{"a": ' * 100_000 + "1", "line 1: .* nested more than"),
    "rather-deep.jsonl": ('{"a": ' * 60 + "1" + "}" * 60, "line 1: .* nested more than"),
    "surrogate.jsonl": ('{"question": "\\ud83d", "answer": 1}', "line 1: .* lone surrogate"),
    "digits.jsonl": ('{"question": "q", "answer": ' + "9" * 5000 + "}", "put it in quotes"),
    "strings.json": ('[\n"q",\n"r"]', r"line 3 \(row 2\): a row must be a JSON object"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_cause(write, name):
    content, cause = BROKEN[name]
    with pytest.raises(PonderError, match=f"(?s){name}: .*{cause}"):
        load_problems(write(content, name))


def test_commas_among_formulas_or_thousands_are_not_decimal(write):
    assert load_problems(write("question;answer\nRoots?;2,5\nRoot?;\\sqrt2\n", "a.csv"))[0].gold == "2,5"
    assert len(load_problems(write("question;answer\nHow many?;2,125\n", "b.csv"))) == 1


@pytest.mark.parametrize(
    ("stored", "gold"),
    [
        ("27.0", "27"),
        ("-1.0", "-1"),
        ("0", "0"),
        ("[27.0]", "27"),
        ("[3, 5]", "3, 5"),
        ("[[1, 2], [3, 4]]", "(1, 2), (3, 4)"),
        ('{"x": 1, "y": 2}', "1, 2"),
        ("12345678901234567890123.0", "12345678901234567890123"),
        ("0.12345678901234567890123", "0.12345678901234567890123"),
    ],
)
def test_a_json_gold_keeps_its_digits(write, stored, gold):
    [problem] = load_problems(write(f'{{"question": "q", "answer": {stored}}}'))
    assert problem.gold == gold
    assert pickle.loads(pickle.dumps(problem.columns))["answer"] == json.loads(stored)


def test_parquet_floats_gain_no_digits(write):
    data = pa.table({"question": ["q", "r"], "answer": pa.array([0.1, 27], pa.float32())})
    assert [problem.gold for problem in load_problems(write(parquet(data), "a.parquet"))] == ["0.1", "27"]


def test_a_long_trace_fits_in_a_cell(write):
    trace = "so,\n" * 50_000 + "4"
    source = write(table([{"q": "q", "r": trace}], ("question", "response")), "a.csv")
    assert load_problems(source, need=["response"])[0].response == trace


FORMATS = {
    "a.jsonl": lambda rows: rows,
    "a.json": json.dumps,
    "wrapped.json": lambda rows: json.dumps({"data": rows}),
    "a.csv": table,
    "a.csv.gz": lambda rows: gzip.compress(table(rows).encode()),
    "a.parquet": lambda rows: parquet(pa.Table.from_pylist(rows)),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("MAX_FILE_BYTES", 2000, "GiB"), ("MAX_ROWS", 3, "3 rows"), ("MAX_ROW_CHARS", 500, "500 characters")],
)
def test_limits_hold_in_every_format(write, monkeypatch, name, limit, value, message):
    source = write(FORMATS[name]([{"question": "a\n" * 1000, "answer": "1"}] * 5), name)
    assert len(load_problems(source)) == 5
    for module in [m for key, m in sys.modules.items() if key.startswith("ponder.data.") and hasattr(m, limit)]:
        monkeypatch.setattr(module, limit, value)
    with pytest.raises(PonderError, match=f"limit of .*{message}"):
        load_problems(source)


@seeded
@given(
    questions=st.lists(st.text('ab1 ,;|"\t\n\u2028é{[#').map("q{}?".format), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
)
def test_any_question_survives_a_table(write, questions, delimiter):
    rows = [{"question": question, "answer": "007"} for question in questions]
    assert essence(write(table(rows, delimiter=delimiter), "a.csv")) == essence(write(rows))


@settings(seeded, max_examples=300)
@given(
    name=st.sampled_from(sorted(SAME)),
    at=st.integers(0, 999),
    cut=st.integers(0, 9),
    noise=st.binary(max_size=3),
)
def test_damage_gives_problems_or_a_message(write, name, at, cut, noise):
    content = SAME[name].encode() if isinstance(SAME[name], str) else SAME[name]
    at %= len(content)
    with suppress(PonderError):
        assert load_problems(write(content[:at] + noise + content[at + cut :], name))
