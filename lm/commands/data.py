"""Show the first documents of a text as a model will get them, and count them all. It trains no model."""

import argparse
from collections.abc import Iterable, Iterator
from textwrap import indent

from lm.commands import add_reading_flags, advising_flags, data_from_flags, with_flags
from lm.console import say, warn
from lm.data.reading.passages import MarkedTurn, Passage, by_document
from lm.data.speakers import name_among
from lm.errors import require

MORE_FLAGS = {"data.path": "", "tokenizer.vocab_size": "--vocab-size"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", nargs="+", metavar="PATH", help="files, folders, globs or URLs, as data.path in training")
    add_reading_flags(parser)
    add("--ignore-roles", nargs="+", default=[], metavar="ROLE", help="speakers to mask, as loss.ignore_roles")
    add("--vocab-size", type=int, metavar="N", help="the size of the vocabulary, as tokenizer.vocab_size")
    add("-n", "--documents", type=int, default=3, metavar="N", help="how many documents to show (default 3)")
    add("--characters", type=int, default=500, metavar="N", help="how much of each one to show (default 500)")


def run(args: argparse.Namespace) -> None:
    from lm.data.config import TokenizerConfig
    from lm.data.corpus import prepare
    from lm.data.reading.reader import Reader
    from lm.data.reading.sources import some
    from lm.data.split import survey
    from lm.data.summary import count_of_documents

    require(args.documents >= 0, "--documents", args.documents, "0 or more")
    require(args.characters > 0, "--characters", args.characters, "above 0")
    with advising_flags(MORE_FLAGS):
        data = data_from_flags(args, args.path)
        tokenizer = TokenizerConfig() if args.vocab_size is None else TokenizerConfig(vocab_size=args.vocab_size)
        reader = Reader.of(data)
        [documents] = survey(reader)
        masked = {name_among(role, documents.turns) for role in args.ignore_roles}
        speakers = f"among the speakers ({some(list(documents.turns)) or 'there are none'})"
        require(masked <= documents.turns.keys(), "--ignore-roles", " ".join(args.ignore_roles), speakers)

        # Printed afterwards, since a progress bar is up while the reader reads.
        for line in list(_documents(reader.passages("Reading"), args.documents, args.characters, masked)):
            say(line)
        say(f"In all: {count_of_documents(len(documents.keys))}, {documents.bytes:,} bytes of text")
        if turns := [f"{role} {count:,}{_mask_note(role, masked)}" for role, count in documents.turns.items()]:
            say(f"Turns: {some(turns)}")
        for warning in reader.warnings:
            warn(with_flags(warning))
        corpus = prepare(data, tokenizer)
    say("\n".join(corpus.describe()))
    for warning in corpus.warnings:
        if warning not in reader.warnings:
            warn(warning)


def _documents(passages: Iterable[Passage], count: int, characters: int, masked: set[str]) -> Iterator[str]:
    for index, document in enumerate(by_document(passages), start=1):
        if index > count:
            return
        yield f"Document {index}"
        start = ""
        length = hidden = 0
        for passage in document:
            if passage.role is None:
                start = (start + passage.text)[:characters]
            elif length < characters:
                is_marked = isinstance(passage, MarkedTurn)
                note = " (masked: marked as bad)" if is_marked else _mask_note(passage.role, masked)
                yield indent(f"{passage.role}{note}:", "  ")
                yield _excerpt(passage.text[: characters - length], len(passage.text))
            else:
                hidden += 1
            length += len(passage.text)
        if start:
            yield _excerpt(start, length)
        if hidden:
            yield f"  ... (more turns: {hidden:,})"
        yield ""


def _mask_note(role: str, masked: set[str]) -> str:
    return " (masked)" if role in masked else ""


def _excerpt(start: str, length: int) -> str:
    more = f" ... ({length - len(start):,} more characters)" if length > len(start) else ""
    return indent(start + more, "    ")
