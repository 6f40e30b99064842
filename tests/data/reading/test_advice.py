import re
from pathlib import Path

import pandas as pd
import pytest
from data.reading.test_reading import read, texts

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


@pytest.mark.parametrize(
    ("name", "marker"), [("endoftext.txt", "<|endoftext|>"), ("prerendered_chatml.jsonl", "<|im_start|>")]
)
def test_another_models_markers_are_named(name, marker):
    [warning] = read(str(SAMPLES / name))[1]
    assert warning.startswith(marker)
    assert "Save each" in warning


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
    assert texts(path, template=re.findall("'data.template=(.*)'", warnings[0])[0])[:2] == list(row.values())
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
