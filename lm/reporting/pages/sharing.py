"""Redaction, which removes credentials, and paths outside the working folder, from what is made to be shared."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm.console import one_line
from lm.keys import Kind
from lm.privacy import TAG, shareable
from lm.reporting.pages.document import Command
from lm.schema import is_of
from lm.storage.records import ARM

if TYPE_CHECKING:
    from lm.reporting.report import Report


class Redactor:
    """Replaces the private settings, commands, messages and folders of some runs, wherever a text quotes them.

    It knows each of them in full. So a text must be redacted before it is shortened or escaped.
    """

    def __init__(self, reports: Iterable["Report"], folders: Iterable[Path | None]) -> None:
        self._aliases: dict[str, str] = {}
        self._uses: Counter[tuple[str, str]] = Counter()
        self._folders = list(map(str, filter(None, folders)))  # of the runs and the report, which commands name
        self._run_names: dict[str, str] = {}  # those that hold a credential
        texts = []
        for report in reports:
            texts += report.record.commands
            self._learn({factor.name: factor.levels for factor in report.factors})
            self._learn(report.record.axes | {"score": report.score.measure})
            for search in report.record.rates:
                self._learn(search.levels)
            for entry in report.statuses + report.rungs:
                run = entry.run
                texts.append(entry.detail)
                self._learn(run.config if run else entry.levels, entry.name)
                if run:
                    texts += run.manifest.command, run.failure.message if run.failure else ""
        aliases = {text: self._free_text(text) for text in set(texts)} | self._aliases | self._run_names
        private = {text: alias for text, alias in aliases.items() if text != alias}
        self._private = {one_line(text): one_line(alias) for text, alias in private.items()} | private
        longest_first = sorted(self._private, key=len, reverse=True)
        choices = "|".join(map(re.escape, longest_first)) or "(?!)"  # the last matches nothing
        self._pattern = re.compile(rf"(?<![\w…])(?:{choices})")

    def __call__(self, value: Any) -> Any:
        """Return the same text, document or JSON, with every text in it redacted."""
        if isinstance(value, Command):
            return Command(list(map(self._word, value.words)))
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self._private[found[0]], value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self, value))
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **self(vars(value)))
        return value

    def _learn(self, settings: Mapping[str, Any], folder: str | None = None) -> None:
        for key, value in settings.items():
            if isinstance(value, list | tuple):
                for item in value:
                    self._learn({key: item}, folder)
            elif isinstance(value, str) and key != ARM and not is_of(key, Kind.TEXT_LIST):
                # An earlier lm named a run's folder after its levels as they were typed, a URL's path included.
                if folder and TAG.search(value) and f"{key.rpartition('.')[2]}_" in folder:
                    self._run_names[folder] = f"…-{folder.rpartition('-')[2]}"  # its id is enough to find it
                if value not in self._aliases:
                    self._aliases[value] = self._alias(key, value)

    def _alias(self, key: str, value: str) -> str:
        """Shorten a value. Two values of one key stay different, even if only their folders differed."""
        alias = shareable({key: value})[key]
        self._uses[key, alias] += 1
        return alias if self._uses[key, alias] == 1 else f"{alias} ({self._uses[key, alias]})"

    def _free_text(self, text: str) -> str:
        for name, alias in self._run_names.items():
            text = text.replace(name, alias)
        return shareable(text)

    def _word(self, word: str) -> str:
        """Redact a word of a command. A path keeps the name of the report's folder, and all that follows it."""
        for folder in sorted(self._folders, key=len, reverse=True):
            word = word.replace(f"{folder}/", f"{shareable(folder)}/", 1)
        return self._free_text(word)
