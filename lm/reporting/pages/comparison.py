"""Several sweeps in words. They are the same for the terminal and for sharing, so they name no private path."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from lm.console import one_line
from lm.keys import as_typed, is_option_of
from lm.privacy import shareable
from lm.reporting.comparison import Change, Comparison
from lm.reporting.pages.columns import Column, Table
from lm.reporting.pages.headline import VERBS, unit
from lm.reporting.pages.page import Page
from lm.reporting.pages.sharing import for_sharing
from lm.reporting.pages.wording import NOTHING, counted, listing, outcome_and_size
from lm.storage.arm_id import ARM

MOST_SPELLED_OUT = 4


class ComparisonPage:
    """A comparison in words."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.reports = list(map(for_sharing, comparison.reports))
        self.pages = list(map(Page, self.reports))
        self.sweeps = _numbered([report.name for report in self.reports])
        self.labels = _numbered(list(map(_label, comparison.changes)))
        self.title = one_line(f"Report on {listing(self.sweeps)}")
        self.answer = list(map(one_line, self._answer()))
        self.cautions = list(map(one_line, self._cautions()))
        tables = {"effects": self._effects(), "changes": self._changes(), "baselines": self._baselines()}
        self.tables = {name: table for name, table in tables.items() if table.rows}

    def _answer(self) -> Iterator[str]:
        changes = zip(self.labels, self.comparison.changes, strict=True)
        shared = [(label, change) for label, change in changes if len(list(filter(None, change.effects))) > 1]
        if not shared:
            yield "No two of these sweeps make the same change, with the same options and code."
            yield from (f"In {name}: {' '.join(page.answer)}" for name, page in self._named_pages)
        for label, change in shared[:MOST_SPELLED_OUT]:
            where = defaultdict(list)
            for name, effect in zip(self.sweeps, change.effects, strict=True):
                if effect:
                    where[effect.outcome].append(name)
            clauses = [f"{VERBS.get(outcome, [outcome])[0]} in {listing(names)}" for outcome, names in where.items()]
            yield f"{label}: {'; '.join(clauses)}."
        if shared and (left := len(self.labels) - len(shared[:MOST_SPELLED_OUT])):
            yield f"The table has {counted(left, 'more change')}."

    def _cautions(self) -> Iterator[str]:
        if len(self._texts) > 1:
            yield "The sweeps were scored on different texts. Compare their verdicts, and not the sizes of the effects."
        yield from (f"{name}: {caution}" for name, page in self._named_pages for caution in page.cautions)

    @property
    def _named_pages(self) -> Iterator[tuple[str, Page]]:
        return zip(self.sweeps, self.pages, strict=True)

    @property
    def _texts(self) -> list[str]:
        return list(dict.fromkeys(text for report in self.reports for text in report.texts))

    def _by_sweep(self, title: str, rows: dict[str, list[str]]) -> list[Column]:
        columns = [Column(name, [row[at] for row in rows.values()], words=True) for at, name in enumerate(self.sweeps)]
        return [Column(title, list(rows), words=True), *columns]

    def _effects(self) -> Table:
        cells = [list(map(outcome_and_size, change.effects)) for change in self.comparison.changes]
        caption = (
            "Each sweep's verdict, its difference in bits per byte (negative is better) and the 95% interval, as "
            "lm report gives them for that folder alone. Two verdicts can differ by luck, or by the number of seeds."
        )
        return Table("Effects", self._by_sweep("Change", dict(zip(self.labels, cells, strict=True))), caption)

    def _changes(self) -> Table:
        keys = []
        names = []
        for change in self.comparison.changes:
            settings = change.settings.items()
            keys.append(", ".join(f"{key} {_shown(key, old)} → {_shown(key, new)}" for key, (old, new) in settings))
            names.append(", ".join(dict.fromkeys(shareable(effect.name) for effect in change.effects if effect)))
        columns = {"Change": self.labels, "Keys": keys, "Called": names}
        caption = "Changes are matched by these keys and by their code, and not by their names."
        return Table("What each change sets", [Column(*each, words=True) for each in columns.items()], caption)

    def _baselines(self) -> Table:
        runs = [next(iter(report.compared_runs), None) for report in self.comparison.reports]
        keys = dict.fromkeys(key for run in runs if run for key in run.identity)
        differing = [key for key in keys if len({run.value(key) for run in runs if run}) > 1]
        rows = {
            "Runs": [page.scope for page in self.pages],
            "Validation text": [f"text {self._texts.index(run.text) + 1}" if run else NOTHING for run in runs],
            "Score": [f"{report.metric} {unit(report)}" for report in self.reports],
            **{key: [_shown(key, run.value(key)) if run else NOTHING for run in runs] for key in differing},
        }
        return Table("The sweeps, and how their baselines differ", self._by_sweep("What", rows))


def _label(change: Change) -> str:
    return _what(change) + shareable(next(filter(None, change.effects)).where)


def _what(change: Change) -> str:
    effects = list(filter(None, change.effects))
    if of_keys := [effect for effect in effects if effect.factor != ARM]:
        return shareable(of_keys[0].name)
    keys = [key for key in change.settings if not is_option_of(key, "ideas", "callbacks")] or list(change.settings)
    words = [f"{key}={_shown(key, change.settings[key][1])}" for key in keys]
    return listing(words) if words else effects[0].name


def _shown(key: str, value: Any) -> str:
    return as_typed(shareable({key: value})[key])


def _numbered(names: list[str]) -> list[str]:
    """Those that are alike, told apart."""
    counts = Counter(names)
    return [f"{name} ({names[: at + 1].count(name)})" if counts[name] > 1 else name for at, name in enumerate(names)]
