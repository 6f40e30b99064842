"""The unit that text streams in, so that no document has to fit in memory."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, groupby
from typing import NamedTuple

PASSAGE_CHARACTERS = 16_384
_END_OF_TEXT = re.compile(r"^<\|endoftext\|>\n?|<\|endoftext\|>$\n?", re.MULTILINE)


class Passage(NamedTuple):
    """A stretch of plain text, or one whole turn of a chat."""

    text: str
    role: str | None = None
    opens_document: bool = False


class MarkedTurn(Passage):
    """A turn that its file marks as bad. The model reads it, and is not trained to write it."""

    __slots__ = ()


Part = Callable[[str], Iterator[Passage]]  # It reads a text afresh, under a progress bar with this title.


def joined(parts: Sequence[Part]) -> Part:
    return lambda title: chain.from_iterable(part(title) for part in parts)


def by_document(passages: Iterable[Passage]) -> Iterator[Iterator[Passage]]:
    count = 0

    def number(passage: Passage) -> int:
        nonlocal count
        count += passage.opens_document
        return count

    return (document for _, document in groupby(passages, number))


def renamed(passages: Iterable[Passage], name_of: Callable[[str], str]) -> Iterator[Passage]:
    """Give each turn's speaker another name."""
    name_of = cache(name_of)
    for passage in passages:
        name = passage.role and name_of(passage.role)
        yield passage if name == passage.role else passage._replace(role=name)


def cut(blocks: Iterable[str], size: int = PASSAGE_CHARACTERS) -> Iterator[str]:
    """Cut a text into stretches of at most `size` characters, at places that do not depend on how it arrived."""
    text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > size:
            end = _token_boundary(text, start + size // 2, start + size)
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def _token_boundary(text: str, earliest: int, latest: int) -> int:
    """Tokens begin with their space, so a cut before the spaces of a word changes none of them."""
    if (space := text.rfind(" ", earliest, latest)) >= 0:
        return earliest + len(text[earliest:space].rstrip(" "))
    return text.rfind("\n", earliest, latest) + 1 or latest


def plain_documents(blocks: Iterable[str]) -> Iterator[Passage]:
    """Many public sets end each text with <|endoftext|>, at the start or the end of a line."""
    parts = (
        Passage(text, opens_document=index > 0)
        for stretch in cut(blocks)
        for index, text in enumerate(_END_OF_TEXT.split(stretch))
    )
    for document in by_document(parts):
        yield from plain_document(part.text for part in document)


def plain_document(blocks: Iterable[str]) -> Iterator[Passage]:
    """Give the passages of one text, or none if it is blank."""
    stretches = cut(blocks)
    opening = []
    for stretch in stretches:
        opening.append(stretch)
        if not stretch.isspace():
            yield from (Passage(text, opens_document=index == 0) for index, text in enumerate(opening))
            yield from map(Passage, stretches)
