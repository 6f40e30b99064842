"""Joins the exports of one chat. They are matched by content, since file names, time zones and date styles differ."""

from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise

import numpy as np

OPENING = 20  # messages. Where two exports overlap, the opening of one lies within the other.
MATCHES_PER_MISMATCH = 4  # a few messages may have been edited in between


def merge_overlaps(chats: list[np.ndarray], texts: np.ndarray, times: np.ndarray, files: Sequence[int]) -> None:
    """A chat holds the numbers of its messages, and `texts` their hashes. A chat that joins another becomes empty."""
    minutes = times // 60
    keys = texts + np.nan_to_num(minutes % 15).astype(np.int64)  # time zones differ by quarters of an hour

    def by_time(chat: np.ndarray) -> Iterator[tuple[Hashable, int]]:
        chat = chat[~np.isnan(minutes[chat])]
        return zip(zip(texts[chat].data, minutes[chat].data, strict=True), chat.data, strict=True)

    def by_neighbour(chat: np.ndarray) -> Iterator[tuple[Hashable, int]]:
        return zip(pairwise(keys[chat].data), chat.data, strict=False)

    chat_of = np.zeros(len(keys), np.int64)
    for index, chat in enumerate(chats):
        chat_of[chat] = index
    twins: dict[int, int] = {}  # of the messages that were dropped
    for anchors in by_time, by_neighbour:
        openings = dict(anchor for chat in chats for anchor in anchors(chat[:OPENING]))
        candidates = {
            (index, anchor): [number, openings[anchor]]
            for index, chat in enumerate(chats)
            for anchor, number in anchors(chat)
            if anchor in openings and files[number] != files[openings[anchor]]
        }
        for pair in candidates.values():
            while pair[0] in twins or pair[1] in twins:
                pair = [twins.get(number, number) for number in pair]
            kept, other = sorted(pair, key=lambda number: -len(chats[chat_of[number]]))
            into, out_of = chat_of[kept], chat_of[other]
            if into != out_of and (joined := _aligned(chats[into], chats[out_of], kept, other, keys, twins)):
                times[chats[out_of]] += times[kept] - times[other]
                chat_of[chats[out_of]] = into
                chats[into] = np.concatenate(joined)
                chats[out_of] = chats[out_of][:0]


def _aligned(
    long: np.ndarray, short: np.ndarray, in_long: int, in_short: int, keys: np.ndarray, twins: dict[int, int]
) -> list[np.ndarray]:
    """The stretches of two chats that share a message, in order and each once. None, unless they are one chat."""
    lead = int(np.argmax(long == in_long) - np.argmax(short == in_short))
    first, ours = np.split(long, [max(0, lead)])
    second, theirs = np.split(short, [max(0, -lead)])
    if 2 * np.isin(keys[ours], keys[theirs]).sum() < min(len(ours), len(theirs)):  # much faster than aligning them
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
