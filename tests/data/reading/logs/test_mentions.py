"""A speaker's name inside a message is that speaker."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.data.config import DataConfig, TokenizerConfig
from lm.data.placeholders import MENTIONS, READS_MENTIONS, Mentions
from lm.data.reading.logs import conversations
from lm.data.reading.passages import Passage
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_source
from lm.data.tokenizers.own import train_tokenizer


def last_of(*turns):
    mentions = Mentions()
    return [mentions.numbered(*turn.split(": ", 1)) for turn in turns][-1]


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        (["Ann: a", "Bob: b", "Cyd: Ann, ask @Bob"], "⓶, ask @⓵"),
        (["Ann: a", "Bob: b", "Ann: c", "Bob: d", "Bob: Ann, I am Bob"], "⓵, I am Bob"),
        (["Ann: a", "Bob: Anna and JoAnn, Anné, Cyd"], "Anna and JoAnn, Anné, Cyd"),
        (["Ann Lee: a", "Bob: Ann Lee, or Ann"], "⓵, or ⓵"),
        (["森川: a", "Ann: b", "春野: 森川さんとAnnさん"], "⓶さんと⓵さん"),
        (["[x]_y|z: a", "Bob: [x]_y|z: b"], "⓵: b"),
        (["link: a", "Bob: link, see <|link|>"], "⓵, see <|link|>"),
        (["Bob: I will, I will", "Will: a", "Bob: Will you?"], "Will you?"),
        (["user: a", "assistant: Add a user"], "Add a user"),
        (["Al: a", "林: b", "Bob: Al 林"], "Al 林"),
    ],
)
def test_names_are_numbered_by_who_spoke_last(turns, expected):
    assert last_of(*turns) == expected


NAMES = st.sampled_from(["ab", "abc", "ab-c", "é_a", "森川", "c.a"])


@given(st.lists(st.tuples(NAMES, st.lists(NAMES | st.text("abc :", max_size=3)).map("".join))))
def test_no_text_is_lost_and_no_byte_is_gained(turns):
    """Otherwise bits per byte would be flattered."""
    mentions = Mentions()
    for speaker, text in turns:
        names = dict(zip(map(ord, MENTIONS), mentions.others(speaker), strict=False))
        numbered = mentions.numbered(speaker, text)
        assert numbered.translate(names) == text
        assert len(numbered.encode()) <= len(text.encode())


def test_a_pause_sends_people_away_and_a_cut_for_length_does_not(read, write, monkeypatch):
    monkeypatch.setattr(conversations, "LONGEST_BYTES", 12)
    log = write("a.log", "[10:00] <ann> hello all\n[10:01] <bob> ann: hello\n[14:00] <bob> ann: bye\n")
    assert read(log).texts == [["hello all"], ["⓵: hello"], ["ann: bye"]]
    assert read(log, mentions=False).texts[1] == read(log, placeholders=False).texts[1] == ["ann: hello"]
    earlier = Reader(
        find_source("data.path", str(log)), DataConfig(pattern=r"^\S+ <(?P<speaker>\w+)> (?P<text>.*)"), edition=3
    )
    assert [turn.text for turn in earlier.passages("")][1] == "ann: hello"


@pytest.mark.parametrize("text", ["⓵: the cat sat, ⓶ and ⓵さん", "the cat sat"], ids=["pieces", "bytes"])
def test_an_export_cannot_write_a_mention(text):
    config = TokenizerConfig(vocab_size=300, symbols=[READS_MENTIONS])
    tokenizer = train_tokenizer([Passage(text)] * 50, 50 * len(text.encode()), config)
    banned = set(tokenizer.banned_in_exports)
    for written in "⓵", "⓵: the", "the ⓵", "sat, ⓶ and", "⓵さん":
        assert banned & set(tokenizer.encode(written))
    assert not banned & set(tokenizer.encode("the cat sat: さん"))
