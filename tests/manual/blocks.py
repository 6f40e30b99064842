"""The manual's pages, and their blocks of commands, code and output."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A line of an indented block that starts in another way is output, so a command that this misses fails its test too.
COMMAND = re.compile(r"(python|lm|make) ")
MARK = re.compile(r"<!-- not run: (.+) -->")
# What differs from run to run: a cut, and any word with a digit or a slash in it.
CHANGING = re.compile(r"\.\.\.|…|\S*[\d/]\S*")


class Block(NamedTuple):
    kind: str  # sh, python, yaml, text for output, or another that nothing runs
    content: str
    why_not_run: str | None


def tokens_of(page):
    return MarkdownIt("gfm-like", {"linkify": False}).parse(page.read_text(encoding="utf-8"))


def blocks_of(page):
    for before, token in itertools.pairwise(tokens_of(page)):
        mark = MARK.match(before.content) if before.type == "html_block" else None
        content = token.content.replace("\\\n", "")
        if token.type == "fence" or (token.type == "code_block" and mark):
            yield Block(token.info or "sh", content, mark and mark[1])
        elif token.type == "code_block":
            for is_command, lines in itertools.groupby(content.splitlines(), lambda line: bool(COMMAND.match(line))):
                yield Block("sh" if is_command else "text", "\n".join(lines), None)


def block_with(words):
    """The content of the manual's first block that has these words, on whichever page it is."""
    return next(block.content for page in MANUAL for block in blocks_of(page) if words in block.content)


def name_of(page):
    return str(page.relative_to(ROOT))


def fixed_words(output):
    """The stretches of a page's output that any run prints. Two spaces part a table's columns."""
    stretches = (part for line in output.splitlines() for part in re.split(r"\s\s+", CHANGING.sub("  ", line)))
    return [words.strip() for words in stretches if re.search(r"\w", words)]
