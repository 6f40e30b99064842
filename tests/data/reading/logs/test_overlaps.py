"""Exports of one chat, in any cuts and any order, read as the whole chat does."""

import json
import random
import zipfile
from datetime import datetime, timedelta
from itertools import pairwise

import pytest

NAMES = "Red", "Blue", "+44 7700 900123"


def chat(rng, length):
    """With stock replies, several messages in a minute, and pauses."""
    now = datetime(2024, 3, 1, 10)
    messages = []
    for number in range(length):
        now += timedelta(seconds=rng.choice([5, 20, 70, 300, 300, 40_000]))
        messages.append(
            (now, rng.choice(NAMES), rng.choice(["ok", "haha", *[f"word {rng.random():.4f} {number}"] * 3]))
        )
    return messages


def lines(line, heading=""):
    return lambda messages: heading + "".join(line.format(time, name, text) for time, name, text in messages)


def rows(row, around=lambda rows: rows):
    return lambda messages: json.dumps(around([row(time, name, text) for time, name, text in messages]))


def seconds(time):
    return (time - datetime(1970, 1, 1)).total_seconds()


PROGRAMS = {
    "Android.txt": lines("{0:%d/%m/%Y, %H:%M} - {1}: {2}\n"),
    "iPhone.txt": lines("[{0:%m/%d/%y, %I:%M:%S %p}] {1}: {2}\n"),
    "LINE.txt": lines("\n{0:%Y/%m/%d}(Mon)\n{0:%H:%M}\t{1}\t{2}\n", "[LINE] Walks\n"),
    "Discord.txt": lines("[{0:%m/%d/%Y %H:%M}] {1}\n{2}\n\n\n", "=" * 62 + "\nGuild: Walks\n\n"),
    "Discord.csv": lines("{1},{1},{0},{2},,\n", "AuthorID,Author,Date,Content,Attachments,Reactions\n"),
    "IRC.log": lines("{0:%b %d %H:%M:%S} <x{1}>\t{2}\n"),
    "table.csv": lines("{0},{1},{2}\n", "time,speaker,text\n"),
    "Slack.json": rows(lambda time, name, text: {"type": "message", "ts": seconds(time), "user": name, "text": text}),
    "Messenger.json": rows(
        lambda time, name, text: {"sender_name": name, "timestamp_ms": 1000 * seconds(time), "content": text},
        lambda rows: {"messages": rows[::-1]},
    ),
    "Telegram.json": rows(
        lambda time, name, text: {"type": "message", "date": str(time), "from": name, "text": text},
        lambda rows: {"id": 5, "messages": rows},
    ),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_cuts_that_overlap_give_the_whole_chat(read, write, tmp_path, program):
    for seed in range(8):
        rng = random.Random(f"{program} {seed}")
        messages = chat(rng, 60)
        edges = [0, *sorted(rng.sample(range(3, 57), rng.randrange(4))), 60]
        cuts = [(max(0, start - rng.choice([1, 2, 3, 30])), end) for start, end in pairwise(edges)]
        cuts.append(sorted(rng.sample(range(0, 61, 3), 2)))
        rng.shuffle(cuts)
        folder = tmp_path / str(seed)
        folder.mkdir()
        for number, (start, end) in enumerate(cuts):
            text = PROGRAMS[program](messages[start:end])
            if rng.random() < 0.5:
                write(f"{seed}/{number} {program}", text)
            else:
                with zipfile.ZipFile(folder / f"{number}.zip", "w") as archive:
                    archive.writestr(program, text)
        assert read(folder).chats == read(write(program, PROGRAMS[program](messages))).chats


def test_a_later_export_may_differ_in_zone_style_names_and_a_few_messages(read, write, tmp_path):
    messages = chat(random.Random(0), 80)
    later = [(time + timedelta(hours=5, minutes=30), name.replace("Red", "Mum"), text) for time, name, text in messages]
    del later[3]
    later[30] = *later[30][:2], "edited"
    write("both/a.txt", PROGRAMS["Android.txt"](messages[:50]))
    write("both/b.txt", PROGRAMS["iPhone.txt"](later))
    found = read(tmp_path / "both")
    assert sorted(text for _, text in found.turns) == sorted(["edited", *(text for _, _, text in messages)])
    assert "count once: 48" in found.notes


def test_chats_that_only_share_a_greeting_stay_apart(read, write, tmp_path):
    greeting = [(datetime(2024, 1, 1), "Red", "Happy new year to you all!"), (datetime(2024, 1, 1), "Blue", "ok")]
    paths = [
        write(f"all/{seed}.txt", PROGRAMS["Android.txt"](greeting + chat(random.Random(seed), 5))) for seed in (1, 2)
    ]
    assert read(tmp_path / "all").texts == read(paths[0]).texts + read(paths[1]).texts


def test_an_assistants_chats_are_merged_though_they_have_no_times(read, write, tmp_path):
    def export(*chats):
        def turns(texts):
            return [{"sender": ("human", "assistant")[at % 2], "text": text} for at, text in enumerate(texts)]

        return json.dumps([{"uuid": "", "chat_messages": turns(texts)} for texts in chats])

    first, second = ["Hi", "Hello", "A hill?", "Box Hill."], ["Hi", "Hello", "A lake?", "Lake Biwa."]
    write("both/a.json", export(first, second))
    write("both/b.json", export([*second, "Thanks"], first, ["Hi", "Hello", "Bye"]))
    assert sorted(read(tmp_path / "both").texts) == [first, [*second, "Thanks"], ["Hi", "Hello", "Bye"]]
