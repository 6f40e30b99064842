"""Joins the exports of one chat. They are matched by content, since file names, time zones and date styles differ."""

from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise

import numpy as np

from lm.data.reading.logs.times import LATEST_SECOND

MINUTES_A_DAY = 24 * 60
OPENING = 20  # messages. Where two exports overlap, the opening of one lies within the other.
MATCHES_PER_MISMATCH = 4  # a few messages may have been edited in between


def merge_overlaps(
    chats: list[np.ndarray], texts: np.ndarray, speakers: np.ndarray, times: np.ndarray, files: Sequence[int]
) -> None:
    """A chat holds the numbers of its messages, and `texts` their hashes. A chat that joins another becomes empty."""
    minutes = (np.nan_to_num(times).clip(0, LATEST_SECOND) // 60).astype(np.int64)
    keys = texts + minutes % 15  # time zones differ by quarters of an hour
    # A short export may not show whether its dates start with the day, so 3 April must be the same as 4 March.
    days = minutes.astype("datetime64[m]").astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    moments = minutes % MINUTES_A_DAY + MINUTES_A_DAY * (months.astype(int) % 12 + (days - months).astype(int))

    def by_time(chat: np.ndarray) -> Iterator[tuple[Hashable, int]]:
        chat = chat[~np.isnan(times[chat])]
        return zip((texts[chat] + moments[chat] * len(texts) + speakers[chat]).data, chat.data, strict=True)

    def by_neighbour(chat: np.ndarray) -> Iterator[tuple[Hashable, int]]:
        return zip(pairwise(keys[chat].data), chat.data, strict=False)

    chat_of = np.zeros(len(keys), np.int64)
    for index, chat in enumerate(chats):
        chat_of[chat] = index
    twins: dict[int, int] = {}  # of the messages that were dropped
    for anchors in by_time, by_neighbour:
        # Of equal anchors the first counts. A start that is too early does no harm to the alignment.
        openings = dict(reversed([anchor for chat in chats for anchor in anchors(chat[:OPENING])]))
        candidates: dict[Hashable, list[int]] = {}
        for index, chat in enumerate(chats):
            for anchor, number in anchors(chat):
                if anchor in openings and files[number] != files[openings[anchor]]:
                    candidates.setdefault((index, anchor), [number, openings[anchor]])
        for pair in candidates.values():
            while pair[0] in twins or pair[1] in twins:
                pair = [twins.get(number, number) for number in pair]
            kept, other = sorted(pair, key=lambda number: -len(chats[chat_of[number]]))
            into, out_of = chat_of[kept], chat_of[other]
            if into != out_of and (joined := _aligned(chats[into], chats[out_of], kept, other, keys, twins)):
                dropped = next(reversed(twins))
                times[chats[out_of]] += times[twins[dropped]] - times[dropped]
                chat_of[chats[out_of]] = into
                chats[into] = np.concatenate(joined)
                chats[out_of] = chats[out_of][:0]


def _aligned(
    long: np.ndarray, short: np.ndarray, in_long: int, in_short: int, keys: np.ndarray, twins: dict[int, int]
) -> list[np.ndarray]:
    """The stretches of two chats that share a message, in order and each once. None, unless they are one chat."""
    at, their_at = int(np.argmax(long == in_long)), int(np.argmax(short == in_short))
    before = 2 * min(at, their_at)  # with room for messages that only one of them has
    first, ours = np.split(long, [max(0, at - before)])
    second, theirs = np.split(short, [max(0, their_at - before)])
    if 3 * np.isin(keys[ours], keys[theirs]).sum() < min(len(ours), len(theirs)):  # much faster than aligning them
        return []
    stretches = [first, second]
    matches: dict[int, int] = {}
    mismatches = 0
    matcher = SequenceMatcher(None, keys[ours].tolist(), keys[theirs].tolist())
    for kind, start, end, their_start, their_end in matcher.get_opcodes():
        stretches.append(ours[start:end])
        if kind == "equal":
            matches.update(zip(theirs[their_start:their_end].data, ours[start:end].data, strict=True))
        else:
            stretches.append(theirs[their_start:their_end])
            mismatches += min(end - start, their_end - their_start)
    if len(matches) < MATCHES_PER_MISMATCH * mismatches:
        return []
    twins.update(matches)
    return stretches
