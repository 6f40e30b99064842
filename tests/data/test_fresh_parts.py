"""The parts that confirmations are scored on, checked letter by letter: each letter of these texts occurs once."""

import json

import pytest

from lm.data.config import FRESH_PARTS, DataConfig
from lm.data.history import NO_HISTORY, History, TextStats
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_source
from lm.data.split import split_text
from lm.errors import UserError


def letters(start, count):
    return "".join(map(chr, range(0x4E00 + start, 0x4E00 + start + count)))


def chat(number):
    turns = [{"role": role, "content": letters(40 * number + at, 20)} for role, at in (("user", 0), ("assistant", 20))]
    return json.dumps({"messages": turns})


TEXTS = {
    "one.txt": letters(0, 12_000),
    "many.jsonl": "\n".join(json.dumps({"text": letters(60 * n, 1 + n * 7 % 60)}) for n in range(200)),
    "chats.jsonl": "\n".join(map(chat, range(200))),
}


def split(path, earlier=NO_HISTORY, **settings):
    config = DataConfig(path=str(path), **settings)
    readers = [Reader(find_source("data.path", each), config) for each in (config.path, config.val_path) if each]
    return split_text(config, readers, earlier)


def text(side):
    return "".join(passage.text for passage in side(""))


@pytest.mark.parametrize(("name", "has_val_path"), [*((name, False) for name in TEXTS), ("one.txt", True)])
def test_the_parts_divide_the_training_text_and_are_not_trained_on(tmp_path, name, has_val_path):
    (path := tmp_path / name).write_text(TEXTS[name], "utf-8")
    (tmp_path / "val.txt").write_text(letters(15_000, 500), "utf-8")
    settings = {"val_path": str(tmp_path / "val.txt")} if has_val_path else {}
    usual = text(split(path, **settings).train)
    parts = []
    for number in range(FRESH_PARTS):
        found = split(path, fresh_part=number, **settings)
        parts.append(text(found.val))
        assert sorted(text(found.train) + parts[-1]) == sorted(usual)
        assert 0.4 < len(parts[-1]) * FRESH_PARTS / len(usual) < 1.6
        if name == "chats.jsonl":
            turns = [(passage.role, len(passage.text), passage.opens_document) for passage in found.val("")]
            assert turns == [("user", 20, True), ("assistant", 20, False)] * (len(turns) // 2)
    assert sorted("".join(parts)) == sorted(usual)


def test_a_part_follows_from_the_content_and_keeps_copies_together(tmp_path):
    lines = TEXTS["many.jsonl"].split("\n")
    (tmp_path / "val.txt").write_text("other text")
    found = []
    for name, rows in ("a", lines), ("b", lines[::-1] * 2):
        (path := tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
        found.append(split(path, fresh_part=7, val_path=str(tmp_path / "val.txt")))
    assert sorted(text(found[0].val) * 2) == sorted(text(found[1].val))


def test_no_part_holds_what_the_starting_model_was_trained_on(tmp_path):
    (path := tmp_path / "one.txt").write_text(letters(0, 6000), "utf-8")
    first = split(path)
    trained = TextStats()
    seen = "".join(passage.text for passage in trained.watch(first.train("")))
    history = History.of(trained, TextStats.of([]))
    with pytest.raises(UserError, match=r"too little text that is new to the model of train\.init_from"):
        split(path, history, fresh_part=0)
    path.write_text(letters(0, 12_000), "utf-8")
    for number in range(0, FRESH_PARTS, 3):
        assert set(seen).isdisjoint(text(split(path, history, fresh_part=number).val))
