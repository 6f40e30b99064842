import argparse
import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from data.reading.test_reading import read, texts
from helpers import config_of

from lm.commands import add_reading_flags, reading_settings, with_flags
from lm.errors import UserError

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize(
    ("name", "chats", "warning"),
    [
        ("openai_preference.jsonl", 6, "rejected answers: 6"),
        ("chosen_messages.jsonl", 5, "rejected answers: 5"),
        ("from_parquet.csv", 6, ""),
    ],
)
def test_other_shapes_of_a_chat(name, chats, warning):
    turns, warnings = read(str(SAMPLES / name))
    assert [turn.role for turn in turns] == ["user", "assistant"] * chats
    assert not [turn for turn in turns if turn.text in ("No.", "BAD ANSWER")]
    assert warning in " ".join(warnings)


def test_another_models_markers_are_followed_where_they_are_plain_and_else_named(write):
    stories, warnings = read(str(SAMPLES / "endoftext.txt"))
    assert (stories[0].text, len(stories), warnings) == ("Why was the door green? It had been painted.\n", 40, [])
    assert all(story.opens_document for story in stories)
    turns, warnings = read(str(SAMPLES / "prerendered_chatml.jsonl"))
    assert ([turn.role for turn in turns], warnings) == (["user", "assistant"] * 30, [])
    for marker in "<|endoftext|>", "<|im_start|>":
        [turn], [warning] = read(write("a.jsonl", [{"text": f"They write {marker} there."}]))
        assert marker in turn.text
        assert warning.startswith(marker)


def test_every_setting_that_is_advised_works_when_pasted_into_a_shell(write, tmp_path, monkeypatch, capsys):
    """In `lm data`'s spelling and in training's. The names would each break an unquoted command."""
    monkeypatch.chdir(tmp_path)
    said = [{"who's there": "AB"[n % 2], "$said (1)": f"It is {n}, I think."} for n in range(4)]
    bot = {"author": "A", "content": "Beep.", "is_bot": True}
    faults = [
        (write("fields.jsonl", [{"it's $1": "Why is that?", "b; c": "Because."}]), {}),
        (write("both.jsonl", [{"text": "Q A", "prompt": "Why?", "response": "Because."}]), {}),
        (write("role.jsonl", [row | {"text": "x y"} for row in said]), {"template": "<|role:{who's there}|>{text}"}),
        (write("pair.jsonl", [{"a log": said}]), {"template": "{a log.who's there}: {a log.$said (1)}"}),
        (write("stray.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc 12"\n'), {}),
        (write("wide.txt", "Café".encode("utf-16")), {}),
        (write("bots.jsonl", [bot, bot, bot | {"is_bot": False}]), {}),
    ]
    value = r"""(?:'[^']*'|"[^"]*"|[^\s'"])+?(?=[.,]?(?: |$))"""

    def message(path, settings):
        try:
            return " ".join(read(path, **settings)[1])
        except UserError as error:
            return str(error)

    def pasted(words):
        return subprocess.check_output(["sh", "-c", f"printf '%s\\0' {words}"], text=True).split("\0")[:-1]

    parser = argparse.ArgumentParser()
    add_reading_flags(parser)
    for path, settings in faults:
        before = message(path, settings)
        advice = re.search(rf"data\.\w+={value}(?: data\.\w+={value})*", before)[0]
        config = config_of(*pasted(advice)).data
        given = reading_settings(parser.parse_args(pasted(with_flags(advice))))
        assert given == {name: getattr(config, name) for name in given} != {}
        assert read(path, **given)[0]
        assert advice not in message(path, given)


def test_a_table_without_a_header_is_told_so():
    with pytest.raises(UserError, match=r"header is missing\. Add a first line") as refusal:
        read(str(SAMPLES / "no_header.csv"))
    assert "door" not in str(refusal.value)


def test_only_what_would_work_is_offered(write):
    record = {"ask": "Why?", "good": "Because.", "id": "a1", "raw": '{"a": "b c"}', "files": "", "bad_answer": "No."}
    path = write("a.jsonl", [record | {"talk": [{"role": "user", "content": "Hi"}]}])
    with pytest.raises(UserError, match=r"one of: ask, good, files, talk\. ") as refusal:
        read(path)
    [template] = re.findall("data.template='(.*)'", str(refusal.value))
    assert texts(path, template=template) == ["Why?\nBecause."]


@pytest.mark.parametrize("template", ["<|role:{who}|>{said}", "{log.who}: {log.said}"])
def test_a_template_that_would_garble_a_log_is_refused_with_the_cure(write, template):
    path = write("a.jsonl", [{"who": "A", "said": "x", "log": [{"who": "A", "said": "x"}, {"who": "B", "said": "y"}]}])
    with pytest.raises(UserError, match=r"data\.speaker_field=(log\.)?who"):
        read(path, template=template)


def test_alpaca_fields_beside_a_text_get_a_warning(write):
    row = {"instruction": "Name a colour, please.", "output": "Green, like the door."}
    path = write("a.jsonl", [row | {"text": " ".join(row.values())}] * 10)
    _, warnings = read(path)
    assert texts(path, template=re.findall("data.template='(.*)'", warnings[0])[0])[:2] == list(row.values())
    assert re.search(r"not the question and answer.*not trained on: instruction.*output", " ".join(warnings))


@pytest.mark.parametrize(
    "answer", [{"content": None, "refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}]
)
def test_a_refusal_is_an_answer(write, answer):
    path = write("a.jsonl", [{"messages": [{"role": "user", "content": "Do it."}, {"role": "assistant", **answer}]}])
    assert texts(path) == ["Do it.", "No."]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_pandas_json_with_an_index_of_text(write, orient):
    frame = pd.DataFrame({"id": [1, 2], "text": ["One", "Two"]}, index=["first", "second"])
    assert texts(write("a.json", frame.to_json(orient=orient))) == ["One", "Two"]
