import random
import unicodedata
from datetime import datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest

from lm.data.config import DataConfig
from lm.data.reading.logs.conversations import LONGEST_BYTES, MOST_SPEAKERS
from lm.data.reading.passages import by_document
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_source
from lm.data.split import split_text
from lm.errors import UserError

IRC = Path(__file__).parents[1] / "samples" / "irc.log"
START = datetime(2024, 3, 12, 23, 58)
MINUTES = 0, 1, 3, 200, 201
ROWS = [
    {"author": "AB"[n % 2], "content": f"m{n}", "time": START + timedelta(minutes=at)} for n, at in enumerate(MINUTES)
]
PARTED = [["m0", "m1", "m2"], ["m3", "m4"]]
SPELLINGS = {
    "iso": datetime.isoformat,
    "zoned": lambda time: f"{time:%Y-%m-%d %H:%M:%S}+09:00",
    "seconds": lambda time: (time - datetime(1970, 1, 1)).total_seconds(),
    "milliseconds": lambda time: int((time - datetime(1970, 1, 1)).total_seconds() * 1000),
    "spreadsheet": lambda time: (time - datetime(1899, 12, 30)) / timedelta(days=1),
    "day first": lambda time: f"{time:%d/%m/%Y %H:%M}",
    "month first": lambda time: f"{time:%m/%d/%y %I:%M %p}",
    "words": lambda time: f"{time:%a, %d %b %Y %H:%M:%S} GMT",
    "Japanese": lambda time: f"{time:%Y年%m月%d日 %H:%M}",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_rows_are_sorted_and_parted_however_their_times_are_spelt(read, write, spelling):
    rows = [row | {"time": SPELLINGS[spelling](row["time"])} for row in ROWS]
    random.Random(0).shuffle(rows)
    assert read(write("a.jsonl", rows)).texts == PARTED


@pytest.mark.parametrize("suffix", ["csv", "parquet", "json", "csv.gz"])
def test_a_log_is_the_same_in_any_format(read, tmp_path, suffix):
    frame = pd.DataFrame(ROWS[::-1])
    getattr(frame, f"to_{suffix.partition('.')[0]}")(tmp_path / f"a.{suffix}")
    found = read(tmp_path / f"a.{suffix}")
    assert (found.texts, found.warnings) == (PARTED, "")
    assert read(tmp_path / f"a.{suffix}", gap_minutes=1.5).texts == [["m0", "m1"], ["m2"], ["m3", "m4"]]


def test_a_date_and_a_time_can_stand_apart_and_a_time_alone_passes_midnight(read, write):
    rows = [row | {"Date": f"{row['time']:%d.%m.%Y}", "time": f"{row['time']:%H:%M}"} for row in ROWS]
    assert read(write("a.jsonl", rows[::-1])).texts == PARTED
    assert read(write("b.jsonl", [{key: row[key] for key in ROWS[0]} for row in rows])).texts == PARTED


def test_newest_first_also_holds_within_one_minute(read, write):
    rows = [{"speaker": "A", "text": f"m{n}", "time": f"2024-03-01 10:0{n // 2}"} for n in range(4)]
    assert read(write("a.jsonl", rows[::-1])).texts == [["m0", "m1", "m2", "m3"]]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["2024-03-01", "soon"], "line 2: 'soon' is not a time"),
        (["13/01/2024", "01/13/2024"], "line 2: the date .* does not fit"),
        (["01/05/2024", "03/01/2024", "02/03/2024", "04/02/2024", "01/01/2024"], "another order"),
    ],
)
def test_times_that_cannot_be_trusted_are_refused(read, write, times, message):
    with pytest.raises(UserError, match=message):
        read(write("a.jsonl", [{"speaker": "A", "text": "x", "time": time} for time in times]))


def test_no_conversation_crosses_a_channel_or_a_file(read, write, tmp_path):
    rows = [
        {"sender": "A", "message": f"m{n}", "channel": ["tea", "Café", "Tea ", "Cafe\u0301"][n], "ts": n}
        for n in range(4)
    ]
    write("log/a.jsonl", rows)
    write("log/b.jsonl", [rows[0] | {"message": "m4"}])
    assert read(tmp_path / "log").texts == [["m0", "m2"], ["m1", "m3"], ["m4"]]


def test_fields_can_be_named_and_nested(read, write):
    rows = [{"by": {"alias": "AB"[n % 2]}, "said": f"m{n}", "at": -n, "in": "x"} for n in range(2)]
    named = {"speaker_field": "by.alias", "text_field": "said", "time_field": "at", "channel_field": "in"}
    assert read(write("a.jsonl", rows), **named).chats == [[("B", "m1"), ("A", "m0")]]
    in_lists = read(write("b.jsonl", [{"log": rows}] * 2), speaker_field="log.by.alias", text_field="log.said")
    assert in_lists.chats == [[("A", "m0"), ("B", "m1")]] * 2
    with pytest.raises(UserError, match=r"no row has the field 'who'.*speaker_field= to one of: by, said"):
        read(write("a.jsonl", rows), speaker_field="who")


@pytest.mark.parametrize(
    "rows",
    [
        [{"author": "A", "title": "T", "text": "An article"}] * 3,
        [{"name": name, "text": "A product"} for name in "ABC"],
        [{"author": "A", "text": "long " * 300}] * 3,
    ],
)
def test_documents_that_have_a_writer_are_no_log(read, write, rows):
    assert [role for role, _ in read(write("a.jsonl", rows)).turns] == [None] * 3


def test_a_template_reads_a_log_as_documents(read, write):
    assert read(write("a.csv", "speaker,text\nA,x\nB,y\n"), template="{text}").chats == [[(None, "x")], [(None, "y")]]


def test_one_person_is_one_speaker_and_the_rare_share_a_name(read, write):
    spellings = ["Zoë", unicodedata.normalize("NFD", "Zoë"), "\u200eＺoë "]
    names = spellings + [f"regular {n}" for n in range(MOST_SPEAKERS - 2)] * 2 + [f"guest {n}" for n in range(50)]
    found = read(write("a.jsonl", [{"speaker": name, "text": "x"} for name in names]))
    speakers = [speaker for speaker, _ in found.turns]
    assert speakers[:3] + speakers[-50:] == ["Zoë"] * 3 + ["someone"] * 50
    assert len(set(speakers)) == MOST_SPEAKERS


def test_a_long_conversation_is_cut_between_turns(read, write, prose):
    texts = [prose(20, seed) for seed in range(300)]
    chats = read(write("a.jsonl", [{"speaker": "A", "text": text} for text in texts])).texts
    assert [text for chat in chats for text in chat] == texts
    assert all(LONGEST_BYTES - 200 < len("".join(chat)) <= LONGEST_BYTES for chat in chats[:-1])


def test_a_conversation_keeps_its_side_as_it_and_the_log_grow(write, prose):
    def sides(turns, chats):
        rows = [
            {"speaker": "AB"[turn % 2], "text": prose(30, 10 * chat + turn), "room": chat, "ts": 1000 * chat + turn}
            for chat in range(chats)
            for turn in range(turns)
        ]
        config = DataConfig(write("a.jsonl", rows), val_fraction=0.3)
        split = split_text(config, [Reader(find_source("data.path", config.path), config)])
        assert split.method == "whole documents"
        return [{next(chat).text for chat in by_document(side(""))} for side in (split.train, split.val)]

    assert all(before < after for before, after in zip(sides(2, 40), sides(4, 80), strict=True))


def test_a_pattern_reads_a_line_log(read):
    found = read(IRC, pattern=r"^(?P<time>\S+) <(?P<speaker>[^>]+)> (?P<text>.*)")
    assert [speaker for speaker, _ in found.turns] == ["orsolya", "tevin"] * 2
    assert "does not match: 3" in found.warnings


def test_a_person_is_their_id_unless_that_says_whose_chat_it_is(read, write):
    people = ("1", "Sam"), ("2", "Sam"), ("1", "Samuel")
    rows = [{"author_id": id, "author": name, "content": "x"} for id, name in people]
    assert [name for name, _ in read(write("a.jsonl", rows)).turns] == ["Sam", "Sam-2", "Sam"]
    rows = [{"user_id": id, "role": role, "content": "x"} for id in "12" for role in ("user", "assistant")]
    assert [name for name, _ in read(write("b.jsonl", rows)).turns] == ["user", "assistant"] * 2


def test_a_programs_log_is_no_chat(read, write):
    found = read(write("a.txt", "[01/03/2024 10:00:00] INFO: started\n" * 4))
    assert found.turns[0][0] is None
    assert "a.txt" in found.warnings


@pytest.mark.parametrize("pattern", ["(", "(?P<text>.*)", "(?P<speaker>.)(?P<text>.)(?P<tiem>.)"])
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(UserError, match=r"data\.pattern"):
        DataConfig(pattern=pattern)


@pytest.mark.parametrize(
    "setting", [{"gap_minutes": 5}, {"speaker_field": "who"}, {"placeholders": False}, {"bots": True}]
)
def test_a_setting_for_logs_is_not_ignored_in_silence(read, write, setting):
    assert f"data.{next(iter(setting))}" in read(write("a.txt", "Plain text"), **setting).warnings
