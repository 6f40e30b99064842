"""Each shape of record gives the right turns, however it was saved."""

import json
import re

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lm.cli import main
from lm.data.config import DataConfig
from lm.data.reading.passages import MarkedTurn
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_source
from lm.data.split import survey
from lm.errors import UserError


def read(path, **settings):
    """The turns, with a ! after the role of a marked one, and the warnings without their places."""
    reader = Reader(find_source("data.path", str(path)), DataConfig(**settings))
    survey(reader)
    turns = [(p.role and p.role + "!" * isinstance(p, MarkedTurn), p.text) for p in reader.passages("")]
    return turns, [re.sub(", the first in .*", "", warning) for warning in reader.warnings]


def said(*turns):
    return [{"role": role, "content": text} for role, text in turns]


Q, A, SYSTEM = ("user", 'Why "blue", then?'), ("assistant", "It is\n青い."), ("system", "Be brief.")
REJECTED = ["Left out rejected answers: 1 (3 bytes)"]
CALL = '<tool_call>\n{"name": "paint", "arguments": {"coats": 2, "hue": "青"}}\n</tool_call>'
ARGUMENTS = {"coats": 2, "hue": "青"}
FUNCTION = {"name": "paint", "arguments": json.dumps(ARGUMENTS)}
THOUGHT = ("assistant", f"<think>\nHm.\n</think>\n\n{A[1]}")
TOOLS = '<tools>\n{"name": "paint"}\n</tools>'
LONG = "Some more words of prose. " * 5

SHAPES = {
    "instruction": ({"instruction": Q[1], "input": "", "output": A[1]}, [Q, A], []),
    "instruction and input": ({"instruction": "Do", "input": "it", "output": A[1]}, [("user", "Do\n\nit"), A], []),
    "context": ({"instruction": "Do", "context": "it", "response": A[1]}, [("user", "Do\n\nit"), A], []),
    "input alone": ({"input": Q[1], "output": A[1]}, [Q, A], []),
    "completion": ({"id": "a-1", "prompt": Q[1], "completion": A[1]}, [Q, A], []),
    "completion as messages": ({"prompt": said(SYSTEM, Q), "completion": said(A)}, [SYSTEM, Q, A], []),
    "a number as the answer": ({"question": Q[1], "answer": 42}, [Q, ("assistant", "42")], []),
    "history": (
        {"history": [["a", "b"]], "query": Q[1], "response": A[1]},
        [("user", "a"), ("assistant", "b"), Q, A],
        [],
    ),
    "pairs": ({"conversation": [{"human": Q[1], "assistant": A[1]}] * 2}, [Q, A, Q, A], []),
    "answer apart": ({"messages": said(Q), "response": A[1]}, [Q, A], []),
    "preference": (
        {"system": SYSTEM[1], "question": Q[1], "chosen": A[1], "rejected": "No."},
        [SYSTEM, Q, A],
        REJECTED,
    ),
    "preference after a chat": (
        {
            "conversations": [{"from": "human", "value": Q[1]}],
            "chosen": {"from": "gpt", "value": A[1]},
            "rejected": {"from": "gpt", "value": "No."},
        },
        [("human", Q[1]), ("gpt", A[1])],
        REJECTED,
    ),
    "preference as whole chats": (
        {"prompt": Q[1], "chosen": said(Q, A), "rejected": said(("assistant", "No.")), "messages": said(Q, A)},
        [Q, A],
        REJECTED,
    ),
    "preference as transcripts": ({"chosen": "Human: a", "rejected": "No."}, [(None, "Human: a")], REJECTED),
    "system": ({"system": SYSTEM[1], "messages": said(Q, A)}, [SYSTEM, Q, A], []),
    "system twice": ({"system": SYSTEM[1], "messages": said(SYSTEM, Q, A)}, [SYSTEM, Q, A], []),
    "tools": (
        {"tools": [{"name": "paint"}], "messages": said(SYSTEM, Q)},
        [("system", f"{SYSTEM[1]}\n\n{TOOLS}"), Q],
        [],
    ),
    "function call": (
        {"messages": [*said(Q), {"role": "assistant", "function_call": FUNCTION}]},
        [Q, ("assistant", CALL)],
        [],
    ),
    "tool calls": (
        {"messages": [{"role": "assistant", "content": "So:", "tool_calls": [{"id": "c1", "function": FUNCTION}] * 2}]},
        [("assistant", f"So:\n{CALL}\n{CALL}")],
        [],
    ),
    "tool parts": (
        {
            "messages": said(
                ("assistant", [{"type": "tool_use", "id": "c1", "name": "paint", "input": ARGUMENTS}]),
                ("user", [{"type": "tool_result", "tool_use_id": "c1", "content": "done"}]),
            )
        },
        [("assistant", CALL), ("user", "done")],
        [],
    ),
    "reasoning": ({"messages": [*said(Q), said(A)[0] | {"reasoning_content": "Hm."}]}, [Q, THOUGHT], []),
    "reasoning apart": ({"problem": Q[1], "reasoning": "Hm.", "solution": A[1]}, [Q, THOUGHT], []),
    "reasoning part": (
        {"messages": said(("assistant", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "value": A[1]}]))},
        [THOUGHT],
        [],
    ),
    "image part": (
        {"messages": said(("user", [{"type": "image", "value": "1.png"}, {"type": "text", "value": Q[1]}]))},
        [Q],
        ["Left out message parts that are not text: 1"],
    ),
    "marked turn": (
        {"messages": [*said(Q), {"role": "assistant", "content": "No.", "weight": 0}, said(A)[0] | {"weight": 1}]},
        [Q, ("assistant!", "No."), A],
        ["Masked turns that are marked as bad, so they are context and not trained on: 1 (3 bytes)"],
    ),
    "no question": ({"prompt": "", "completion": A[1]}, [A], ["Kept answers whose question is empty: 1"]),
    "a transcript": (
        {"conversation": "A: Hi"},
        [(None, "A: Hi")],
        ["Read conversation as plain text where it holds no list of messages: 1"],
    ),
    "good label": ({"prompt": Q[1], "completion": A[1], "label": True}, [Q, A], []),
    "a class as the label": (
        {"text": "a", "label": False},
        [(None, "a")],
        ["Kept texts with label: false, which marks only an answer as bad: 1"],
    ),
    "a repeated field": ({"text": f"{LONG}b", "opening": LONG, "ending": "b"}, [(None, f"{LONG}b")], []),
    "unused fields": (
        {
            "messages": [said(Q)[0] | {"note": LONG}],
            "about": {"summary": LONG * 2},
            "uuid": "0123abcd" * 30,
            "at": "1 2" * 50,
        },
        [Q],
        [
            "Text in these fields is not trained on: about (260 bytes), messages.note (130 bytes). "
            "To include it, join the fields with data.template."
        ],
    ),
}


def in_cells(records):
    def cell(value):
        return json.dumps(value, indent=1) if isinstance(value, list | dict) else value

    return pd.DataFrame([{name: cell(value) for name, value in record.items()} for record in records])


def shouted(record):
    return {f" {name.upper()}": value for name, value in record.items()}


SAVERS = {
    "a.jsonl": lambda records, path: path.write_text("\n".join(map(json.dumps, records))),
    "windows.JSONL": lambda records, path: path.write_text(
        "\n\n".join(json.dumps(shouted(record)) for record in records), "utf-8-sig", newline="\r\n"
    ),
    "columns.json": lambda records, path: pd.DataFrame(records).to_json(path),
    "python.csv": lambda records, path: pd.DataFrame(records).to_csv(path),
    "excel.csv": lambda records, path: in_cells(records).to_csv(
        path, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "a.tsv.xz": lambda records, path: in_cells(records).to_csv(path, sep="\t"),
    "a.parquet": lambda records, path: pd.DataFrame(records).to_parquet(path),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_reads_the_same_however_it_was_saved(shape, tmp_path):
    record, turns, warnings = SHAPES[shape]
    for name, save in SAVERS.items():
        save([record], tmp_path / name)
        found = read(tmp_path / name)
        assert found[0] == turns, name
        assert [w.lower().replace(" ", "") for w in found[1]] == [w.lower().replace(" ", "") for w in warnings], name


@pytest.mark.parametrize("name", SAVERS)
def test_shapes_can_share_a_table_and_bad_rows_are_counted(name, tmp_path):
    records = [
        {"messages": said(Q, ("assistant", "BAD")), "label": False},
        {"text": "plain"},
        {"prompt": Q[1], "completion": "BAD", "label": False},
        {"prompt": Q[1], "completion": A[1], "label": True},
        {"system": SYSTEM[1], "messages": said(Q, A)},
    ]
    SAVERS[name](records, tmp_path / name)
    assert read(tmp_path / name) == (
        [(None, "plain"), Q, A, SYSTEM, Q, A],
        ["Left out rows that are marked as bad (label: false): 2"],
    )


def test_a_chosen_field_keeps_its_system_prompt_and_names_the_rest(write):
    path = write("a.jsonl", [{"system": SYSTEM[1], "chosen": said(Q, A), "rejected": said(("assistant", LONG))}])
    turns, [warning] = read(path, text_field="chosen")
    assert turns == [SYSTEM, Q, A]
    assert "rejected (130 bytes)" in warning


def test_a_field_can_hold_whole_records(write):
    path = write("a.json", json.dumps({"data": [{"prompt": Q[1], "completion": A[1]}] * 2}))
    with pytest.raises(UserError, match=r"one of: data\."):
        read(path)
    assert read(path, text_field="data") == ([Q, A, Q, A], [])


@pytest.mark.parametrize("name", SAVERS)
def test_a_template_joins_fields_into_a_text_or_a_chat(name, tmp_path):
    SAVERS[name]([{"s": None, "title": "T", "year": 1990, "body": "{title} <|role:x|>"}], path := tmp_path / name)
    assert read(path, template=r"{{{Title}}}, {year}\n{body}") == ([(None, "{T}, 1990\n{title} <|role:x|>")], [])
    chat = "<|role:system|>{s}<|role:user|>On {title}?<|role:Dr. Ω|>{body}"
    assert read(path, template=chat) == ([("user", "On T?"), ("Dr. Ω", "{title} <|role:x|>")], [])
    with pytest.raises(UserError, match=r"no field 'titel'. data.template can use: .*(title|TITLE)"):
        read(path, template="{titel}")


def test_a_template_reaches_nested_fields_and_lists(write):
    path = write("a.jsonl", [{"post": {"title": LONG, "tags": ["a", "b"]}, "replies": [{"body": "x"}, {"body": "y"}]}])
    assert read(path, template="{post.title}|{post.tags}|{replies.body}") == ([(None, f"{LONG}|a\nb|x\ny")], [])


names = st.sampled_from(
    [
        "text",
        "messages",
        "role",
        "content",
        "value",
        "type",
        "prompt",
        "output",
        "chosen",
        "rejected",
        "system",
        "tools",
        "tool_calls",
        "function",
        "arguments",
        "history",
        "reasoning",
        "label",
        "weight",
        "other",
    ]
)
values = st.recursive(
    st.sampled_from([None, True, False, 0, 1.5, "", "user", "text", "tool_use", "[]", "{}", '[{"a', "[[1, 2]]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
    max_leaves=8,
)
messages = st.lists(
    st.dictionaries(names, values, max_size=3).map(lambda rest: {"role": "user", "content": "a"} | rest)
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow], max_examples=100)
@given(record=st.dictionaries(names, values | messages, max_size=4), field=st.sampled_from([None, None, "other"]))
def test_any_record_is_read_or_refused_by_its_line(record, field, write):
    try:
        turns = read(write("a.jsonl", [record]), text_field=field)[0]
    except UserError as error:
        assert re.search("a.jsonl(, line 1: | is empty)", str(error))  # noqa: PT017
    else:
        assert all(type(text) is str and text for _, text in turns)


def test_lm_data_shows_masked_turns_and_counts(write, capsys):
    marked = {"role": "gpt", "content": "No.", "weight": 0}
    path = write("a.jsonl", [{"text": "x" * 30}, {"messages": [*said(Q), marked, *said(A)]}, {"text": "unseen"}])
    main(["data", path, "-n", "2", "--characters", "25", "--ignore-roles", "human"])
    out, err = capsys.readouterr()
    assert out.splitlines()[:13] == [
        *("Document 1", f"    {'x' * 25} ... (5 more characters)", ""),
        *("Document 2", "  user (masked):", f"    {Q[1]}", "  assistant (masked: marked as bad):", "    No."),
        *("  assistant:", "    It is ... (4 more characters)", ""),
        *("In all: 3 documents, 69 bytes of text", "Turns: user 1 (masked), assistant 2"),
    ]
    assert re.match("Training text: .* tokens", out.splitlines()[13])
    assert err.count("Masked turns") == 1
    main(["data", path, "-n", "2", "--characters", "3"])
    assert "Why ... (14 more characters)\n  ... (more turns: 2)\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Set --text-field to one of: a, b. Or join fields: --template '{a}"),
        (["--template", "{a}", "--ignore-roles", "user"], "--ignore-roles=user is not valid"),
    ],
)
def test_lm_data_advises_its_own_flags(flags, message, write, capsys):
    with pytest.raises(SystemExit):
        main(["data", write("a.csv", "a,b\nc,d\n"), *flags])
    assert message in capsys.readouterr().err
