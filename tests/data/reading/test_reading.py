import bz2
import csv
import gzip
import io
import json
import lzma

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from lm.data.config import DataConfig
from lm.data.reading import parsing
from lm.data.reading.passages import cut
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_source
from lm.data.split import survey
from lm.errors import UserError

TEXTS = ['He said "a, b; c"', "two\nlines\tand a tab", "日本語 🙂 \u2028 it's", "1.50"]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CHAT = [("user", "Hi there"), ("bot 2", "Hello")]
MESSAGES = [{"role": role, "content": text} for role, text in CHAT]


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def parquet_bytes(records):
    file = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(records), file)
    return file.getvalue()


def read(path, **settings):
    reader = Reader(find_source("data.path", path), DataConfig(**settings))
    survey(reader)
    return list(reader.passages("")), reader.warnings


def texts(path, **settings):
    return [passage.text for passage in read(path, **settings)[0]]


ROWS = [("id", "text"), *enumerate(TEXTS)]
SAME_TEXT = {
    "plain.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace("\\n", "\\r\\n"),
    "number.ndjson": JSONL.replace('"1.50"', "1.50"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "lines.json": JSONL,
    "commas.csv": table(ROWS),
    "excel.CSV": "\ufeff" + table([("ID", " Text"), (), ("", ""), *ROWS[1:]], delimiter=";"),
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "column.csv": table([row[1:] for row in ROWS]),
    "quoted column.csv": table([row[1:] for row in ROWS], quoting=csv.QUOTE_ALL),
    "tabs.tsv.GZ": gzip.compress(table(ROWS, delimiter="\t").encode()),
    "table.parquet": parquet_bytes(RECORDS),
    "zipped.jsonl.bz2": bz2.compress(JSONL.encode()),
    "zipped.csv.XZ": lzma.compress(table(ROWS).encode()),
    "frames.jsonl.zst": b"".join(pa.compress(line, "zstd", asbytes=True) for line in JSONL.encode().splitlines(True)),
    "table.parquet.zst": pa.compress(parquet_bytes(RECORDS), "zstd", asbytes=True),
    "comma in header.tsv": table([("id, in full", "text"), *ROWS[1:]], delimiter="\t"),
    "commas in header.csv": table([("id, in full, as given", "text"), *ROWS[1:]], delimiter=";"),
    "padded.csv": "id, text\n" + "".join(f"{n}, {table([[text]])}" for n, text in ROWS[1:]),
    "lists.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    **{f"{orient}.json": pd.DataFrame(RECORDS).to_json(orient=orient) for orient in ("columns", "index", "split")},
}


@pytest.mark.parametrize("name", SAME_TEXT)
def test_every_format_gives_the_same_documents(name, write):
    assert read(write(name, SAME_TEXT[name])) == ([(text, None, True) for text in TEXTS], [])


SAME_CHAT = {
    "messages.jsonl": [{"messages": MESSAGES}],
    "bare.jsonl": [MESSAGES],
    "sharegpt.json": json.dumps([{"conversations": [{"from": role, "value": text} for role, text in CHAT]}]),
    "parts.jsonl": [{"Messages": [{"role": r, "content": [{"type": "text", "text": t[:2]}, t[2:]]} for r, t in CHAT]}],
    "cell.csv": table([["id", "messages"], [1, json.dumps(MESSAGES)]]),
    "indented cell.csv": table([["id", "messages"], [1, json.dumps(MESSAGES, indent=1)]]),
    "pandas cell.csv": pd.DataFrame([{"messages": MESSAGES}]).to_csv(),
    "values.jsonl": [{"messages": [{"role": r, "content": [{"type": "text", "value": t}]} for r, t in CHAT]}],
    "nested.parquet": parquet_bytes([{"text": None, "messages": MESSAGES}]),
}


@pytest.mark.parametrize("name", SAME_CHAT)
def test_every_chat_layout_gives_the_same_turns(name, write):
    assert read(write(name, SAME_CHAT[name])) == ([("Hi there", "user", True), ("Hello", "bot 2", False)], [])


def test_a_text_file_ignores_bom_and_line_ends_and_obeys_the_encoding(write):
    assert texts(write("a.md", "\ufeffcafé\r\nb\r\n")) == ["café\nb\n"]
    assert texts(write("b.txt", "日本\n".encode("cp932")), encoding="cp932") == ["日本\n"]
    assert texts(write("c.csv", "text\n日本\n".encode("utf-16")), encoding="utf-16") == ["日本"]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"a": {"B": "x"}, "text": "no"}, "a.b"),
        ({"a.b": "x"}, "a.b"),
        ({"data": [{"body": "x"}]}, "data.body"),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_text_field_reaches_nested_text(record, field, suffix, write):
    path = write(f"a.{suffix}", [record] if suffix == "jsonl" else parquet_bytes([record]))
    assert texts(path, text_field=field) == ["x"]


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl"])
def test_a_record_of_several_megabytes_is_read_whole(name, write):
    text = 'long, "cell"\n' * 300_000
    content = table([["id", "text"], [1, text]]) if name == "a.csv" else [{"text": text}]
    assert "".join(texts(write(name, content))) == text


def test_what_is_left_out_is_counted_and_located(write):
    image = {"role": "user", "content": [{"type": "image_url"}, {"text": "Look"}]}
    empty = {"role": "assistant", "content": None, "tool_calls": None}
    path = write("a.jsonl", [{"text": "x"}, {"text": None}, {"text": " "}, {"messages": [image, empty]}])
    passages, warnings = read(path)
    assert [passage.text for passage in passages] == ["x", "Look"]
    assert warnings == [
        f"Left out records without text: 2, the first in {path}, line 2.",
        f"Left out message parts that are not text: 1, the first in {path}, line 4.",
        f"Left out messages without text: 1, the first in {path}, line 4.",
    ]


def test_rows_above_the_header_are_reported(write):
    path = write("a.csv", "sep=;\nMy export, May\nid;text\n1;a, b\n")
    assert read(path) == ([("a, b", None, True)], [f"Left out records without text: 2, the first in {path}, line 1."])


BAD_FILES = {
    "latin.txt": ("café".encode("latin-1"), r"latin.txt is not utf-8.*data\.encoding="),
    "wide.csv": ("text\nhi".encode("utf-16-le"), r"wide.csv is not utf-8.*data\.encoding="),
    "broken.jsonl": ('{"text": "a"}\n\n{"text": "b\n', "broken.jsonl, line 3: not valid JSON"),
    "broken.json": ('[\n{"text": "a"},\n{"text":\n b}]', "broken.json, line 4: not valid JSON"),
    "unclosed.json": ('[{"text": "a"},\n{"text": "b"}', "unclosed.json, line 2: not valid JSON"),
    "array.jsonl": ('[\n{"text": "a"}\n]', "array.jsonl, line 1: .*name it .json"),
    "deep.jsonl": ("[" * 100_000, "deep.jsonl, line 1: .*nested too deeply"),
    "deep.json": ("[" * 100_000, "deep.json, line 1: .*nested too deeply"),
    "half.jsonl": ('{"text": "\\ud83d"}', "half.jsonl, line 1: .*half of a character"),
    "object.jsonl": ([{"text": {"en": "a"}}], "object.jsonl, line 1: .*one of: text.en"),
    "both.jsonl": ([{"text": "a", "messages": MESSAGES}], "both.jsonl, line 1: .*one of: text, messages"),
    "speaker.jsonl": ([{"messages": [{"content": "a"}]}], "speaker.jsonl, line 1: a message needs a role"),
    "columns.csv": (
        "title,body\na,b\n",
        "columns.csv, line 2: .*text_field= to one of: title, body.*template='{title}",
    ),
    "columns.json": (pd.DataFrame([{"body": "a"}]).to_json(), "columns.json, line 1: .*one of: body\\."),
    "stray.tsv": ('id\ttext\n1\t"a\n2\tb\n\n3\tc 12"\n', "stray.tsv, line 2: a quote .* line 5.*data.quotes=false"),
    "stray.csv": ('id,text\n1,"a\n2,c 12"\n', "stray.csv, line 2: a quote"),
    "one column.tsv": ('text\n"Go, he said\nIt is 6"\n', "column.tsv, line 2: a quote .* line 3.*data.quotes=false"),
    "quoted word.tsv": ('id\ttext\n1\t"Go" she said\n', "word.tsv, line 2: a broken row.*data.quotes=false"),
    "cut cell.csv": (table([["messages"], [json.dumps(MESSAGES, indent=1)[:-9]]]), "cell.csv, line 2: not valid JSON"),
    "all bad.jsonl": ([{"messages": MESSAGES, "label": False}], "bad.jsonl is empty.*marked as bad"),
    "cut.txt.bz2": (bz2.compress(b"text" * 100)[:-9], "cut.txt.bz2 cannot be read"),
    "cut.txt.xz": (lzma.compress(b"text" * 100)[:-9], "cut.txt.xz cannot be read"),
    "cut.txt.zst": (pa.compress(b"text" * 100, "zstd", asbytes=True)[:-3], "cut.txt.zst cannot be read"),
    **{f"fake.txt.{kind}": ("plain text, really", f"{kind} cannot be read") for kind in ("bz2", "xz", "zst")},
    "columns.parquet": (parquet_bytes([{"q": "a", "r": "b"}]), "columns.parquet, row 1: .*one of: q, r"),
    "twice.csv": ("text,text\na,b\n", "twice.csv, line 1: two columns"),
    "comma.csv": ('id,text\n1,"a\nb"\n2,a, b\n', "comma.csv, line 4: .*3 cells"),
    "quote.csv": ('id,text\n1,"a\n2,b\n', "quote.csv, line 2: a broken row"),
    "cut.txt.gz": (gzip.compress(b"text" * 100)[:-9], "cut.txt.gz cannot be read"),
    "fake.parquet": ("text", "fake.parquet: not a readable Parquet file"),
    "blank.txt": (" \n\n", "blank.txt is empty"),
    "nothing.csv": ("", "nothing.csv is empty"),
    "header.csv": ("text\n", "header.csv is empty"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_line(name, write):
    content, message = BAD_FILES[name]
    with pytest.raises(UserError, match=message):
        read(write(name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_record_past_the_limit_is_refused(name, write):
    with pytest.raises(UserError, match=f"{name}, line 1: .*over the limit"):
        read(write(name, '"' + "x" * parsing.MAX_RECORD_CHARACTERS + 'x"'))


def test_quotes_can_be_declared_as_text_or_as_quoting(write):
    path = write("a.tsv", 'id\ttext\n1\t"a\n2\tb 12"\n')
    assert texts(path, quotes=False) == ['"a', 'b 12"']
    assert texts(path, quotes=True) == ["a\n2\tb 12"]
    assert texts(write("code.tsv", 'name\ttext\nf\t"def f():\n\treturn 1"\n')) == ["def f():\n\treturn 1"]


def test_a_table_by_columns_past_the_record_limit_is_streamed(write, monkeypatch):
    frame = pd.DataFrame([{"id": n, "messages": [*MESSAGES, {"role": "x", "content": None}]} for n in range(30)])
    path = write("a.json", frame.to_json(indent=1))
    whole = read(path)
    assert len(whole[0]) == 60
    monkeypatch.setattr(parsing, "MAX_RECORD_CHARACTERS", 400)
    assert read(path) == whole
    with pytest.raises(UserError, match=r'over the limit.*orient="records"'):
        read(write("b.json", frame.to_json(orient="split")))


json_values = st.recursive(
    st.none() | st.booleans() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=50)
@given(values=st.lists(json_values), block=st.integers(1, 30), indent=st.sampled_from([None, 2]))
def test_streamed_json_matches_the_standard_reader(values, block, indent, monkeypatch):
    monkeypatch.setattr(parsing, "BLOCK_CHARACTERS", block)
    file = io.StringIO(json.dumps(values, indent=indent))
    assert [value for _, value in parsing.read_json(file)] == values


@given(blocks=st.lists(st.text("ab \n")), size=st.integers(2, 12))
def test_cutting_keeps_the_text_and_ignores_how_it_arrived(blocks, size):
    pieces = list(cut(blocks, size))
    assert "".join(pieces) == "".join(blocks)
    assert all(0 < len(piece) <= size for piece in pieces)
    assert pieces == list(cut(["".join(blocks)], size))
