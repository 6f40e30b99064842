"""Whatever has become of a file, it is read or refused with a message."""

import gzip
import json
import random
import re
from pathlib import Path

import pytest
from data.reading.test_reading import parquet_bytes, read
from manual.blocks import block_with

from lm.data.reading.parsing import MOST_LEVELS
from lm.errors import UserError

SAMPLES = Path(__file__).with_name("samples")
EXPORTS = Path(__file__).parents[1] / "stored_runs" / "v4" / "text"
FILES = sorted(path for folder in (SAMPLES, EXPORTS) for path in folder.rglob("*") if path.is_file())
ODD_VALUES = None, True, 0, -1, 1e300, "", "x", "9" * 30, "\ud83d", [], {}, [[]], [None], {"a": {}}, [{"text": 1}]
ODD_TEXT = *'\n\t":,[]{}<>-/.\u200e\0٣²', "99", "0000", "9" * 30, " - ", "24:61"


def with_an_odd_value(value, rng):
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = with_an_odd_value(value[key], rng)
    if rng.random() < 0.1:
        del value[key]
    return value


def damaged(path, rng):
    content = path.read_bytes()[:4000]
    if path.suffix == ".json" and rng.random() < 0.8:
        return json.dumps(with_an_odd_value(json.loads(path.read_bytes()), rng))
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(content) + 1)
        content = content[:at] + rng.choice(ODD_TEXT).encode() + content[at + rng.choice([0, 1, 2, 30]) :]
    return content


def test_a_damaged_file_is_read_or_refused(write, tmp_path):
    rng = random.Random(0)
    outcomes = set()
    for path in FILES * 12:
        try:
            passages, _ = read(write(path.name, damaged(path, rng)))
        except UserError as error:
            assert str(tmp_path) in str(error)  # noqa: PT017
            outcomes.add("refused")
        else:
            assert all(type(passage.text) is str and passage.text.encode() for passage in passages)
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


WHOLE = {
    "a.json": (SAMPLES / "telegram_service.json").read_bytes().strip(),
    "b.json": json.dumps([{"text": "Café", "score": -1.5e-7, "kept": True, "note": None, "bad": False}]).encode(),
    "c.jsonl": json.dumps({"text": "日本語", "kept": True}, ensure_ascii=False).encode(),
    "d.txt.gz": gzip.compress(b"Some text. " * 9),
    "e.zip": (SAMPLES / "whatsapp_export.zip").read_bytes(),
    "f.parquet": parquet_bytes([{"text": "Some text."}]),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_that_was_cut_off_is_called_incomplete(write, name):
    content = WHOLE[name]
    for end in range(2, len(content), 1 + len(content) // 100):
        with pytest.raises(UserError, match=f"{name}.*incomplete"):
            read(write(name, content[:end]))


def test_a_table_that_ends_within_a_quote_is_called_incomplete(write):
    with pytest.raises(UserError, match="incomplete"):
        read(write("a.csv", 'id,text\n1,"One"\n2,"Tw'))


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@pytest.mark.parametrize(
    "record",
    ['{"text": "a", "more": %s}', '{"prompt": "a", "response": %s}', '{"speaker": "A", "text": "a", "channel": %s}'],
)
def test_nesting_is_read_up_to_its_limit(write, record, suffix):
    def nested(levels):
        return write(f"a.{suffix}", record % ('{"a": ' * (levels - 1) + '"b"' + "}" * (levels - 1)))

    assert read(nested(MOST_LEVELS))[0]
    for levels in MOST_LEVELS + 1, 900, 100_000:
        with pytest.raises(UserError, match=f"the limit is {MOST_LEVELS} levels"):
            read(nested(levels))


@pytest.mark.parametrize("unit", [" ", "a", "1 ", " <edit", "\u200e<", "a.jpg (", "<@a|"])
def test_a_very_long_line_is_read(write, unit):
    """A quadratic pattern would take minutes."""
    long = unit * (100_000 // len(unit))
    [pattern] = re.findall("--pattern '(.*)'", block_with("--pattern '"))
    assert not re.search(pattern, long)
    for head in "01/03/2024, 10:00 - Red: ", "[10:00] <Red> ", "2024/03/01(金)\n10:00\tRed\t":
        assert read(write("a.txt", f"{head}Hi{long}!\n{long}\n"))[0][0].role == "Red"
    with pytest.raises(UserError, match="is not a time"):
        read(write("a.jsonl", [{"speaker": "A", "text": "x", "time": f",{long}?" * 2}]), time_field="time")
