"""A forecast in words. They are the same for the terminal and for sharing, so they name no private path."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from lm.console import one_line
from lm.privacy import shareable
from lm.reporting.findings.effects import Effect
from lm.reporting.forecast import Forecast, Trend
from lm.reporting.pages.columns import Column, Table
from lm.reporting.pages.headline import quoted_name, unit
from lm.reporting.pages.page import Page
from lm.reporting.pages.sharing import for_sharing
from lm.reporting.pages.wording import compact, counted, listing, outcome_and_size
from lm.storage.scales_record import Size

REPEATED = "the real runs repeat their text, and there small copies have pointed the wrong way"
REASONS = {
    "repeated": REPEATED,
    "unscaled": "its parameters did not shrink in step with the baseline's",
    "disagreement": "the copies point different ways",
    "fading": "the effect shrinks as the copies grow, and may turn round before the real size",
    "negligible": "in the largest copy it is too small to matter",
    "undecided": "the largest copy gives no verdict",
}


class ForecastPage:
    """A forecast in words."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = replace(forecast, reports=list(map(for_sharing, forecast.reports)))
        self.record = forecast.record
        self.pages = list(map(Page, self.forecast.reports))
        self.copies = [compact(copy.size.parameters) for copy in self.record.copies]
        self.title = one_line(f"Report on {forecast.name}, from {len(self.copies)} scaled-down copies")
        self.answer = list(map(one_line, self._answer()))
        self.cautions = list(map(one_line, self._cautions()))
        tables = {"effects": self._outlooks(), "scales": self._effects(), "copies": self._sizes()}
        self.tables = {name: table for name, table in tables.items() if table.rows}

    @property
    def trends(self) -> list[Trend]:
        return self.forecast.trends_by + self.forecast.trends

    def note(self, trend: Trend) -> str:
        if not trend.doubt:
            return "the copies agree, and the trend holds"
        if trend.doubt in REASONS:
            return REASONS[trend.doubt]
        unsound = (effect for effect in reversed(trend.effects) if effect.note and not _is_plain(effect))
        return f"in a copy, {next(unsound, trend.largest).note}"

    def _answer(self) -> Iterator[str]:
        by = self.forecast.reports[-1].by
        asked = [trend for trend in self.forecast.trends_by or self.forecast.trends if trend.largest.factor != by]
        if not asked:
            yield "There is only one arm, so there is nothing to compare."
            return
        names = defaultdict(list)
        for trend in asked:
            kind = "repeated" if trend.doubt == "repeated" else trend.outlook
            names[kind].append(quoted_name(trend.largest) + trend.largest.where)
        real = self.record.real
        yield f"For {compact(real.parameters)} parameters and {passes_over(real)}:"
        for outlook in "likely to help", "likely to hurt":
            if found := names[outlook]:
                yield f"{listing(found)} {'are' if len(found) > 1 else 'is'} {outlook}."
        if found := names["repeated"]:
            yield f"There is no forecast for {listing(found, 'or')}: {REPEATED}."
            yield "The effects shown hold for the copies alone. For a verdict, leave out ablation.minutes."
        if found := names["cannot tell"]:
            yield f"The copies cannot tell for {listing(found, 'or')}."
            if step := self.record.next_step:
                yield f"With ablation.minutes={step.minutes}, the largest would have {compact(step.parameters)}."
            else:
                yield "There is no much larger copy, so the next step is the real sweep: leave out ablation.minutes."

    def _cautions(self) -> Iterator[str]:
        times = self.record.real.parameters / self.record.copies[-1].size.parameters
        yield f"This is a forecast. No real run was made, and one has {times:,.3g} times the largest copy's parameters."
        if unscaled := list(dict.fromkeys(shareable(arm) for copy in self.record.copies for arm in copy.unscaled)):
            yield (
                f"The parameters of {listing(unscaled)} did not shrink in step with the baseline's, so there is no "
                "forecast there. An idea's options are not scaled: have it take its sizes from model.config."
            )
        where = defaultdict(list)
        for copy, page in zip(self.copies, self.pages, strict=True):
            for caution in page.cautions:
                where[caution].append(copy)
        yield from (f"At {listing(copies)}: {caution}" for caution, copies in where.items())
        if others := len(list(self.forecast.folder.glob("*/manifest.json"))):
            yield f"The folder also holds {counted(others, 'run')} of other commands, which this report leaves out."

    def _changes(self) -> Column:
        return Column("Change", [trend.name for trend in self.trends], words=True)

    def _outlooks(self) -> Table:
        outlooks = Column("In the real runs", [trend.outlook for trend in self.trends], words=True)
        notes = Column("Why", list(map(self.note, self.trends)), words=True)
        return Table("Forecast", [self._changes(), outlooks, notes])

    def _effects(self) -> Table:
        columns = [
            Column(f"{copy} parameters", [outcome_and_size(trend.effects[at]) for trend in self.trends], words=True)
            for at, copy in enumerate(self.copies)
        ]
        caption = (
            f"Each copy's verdict, its difference in {unit(self.forecast.reports[-1])} (negative is better) and the "
            f"95% interval, on {len(self.record.seeds)} seeds."
        )
        return Table("Effects in the copies", [self._changes(), *columns], caption)

    def _sizes(self) -> Table:
        sizes = [*(copy.size for copy in self.record.copies), self.record.real]
        columns = {
            "Parameters": [compact(size.parameters) for size in sizes],
            "Layers": [str(size.layers) for size in sizes],
            "Width": [str(size.width) for size in sizes],
            "Text tokens": [compact(size.text_tokens) for size in sizes],
            "Passes": [f"{size.passes:.3g}" for size in sizes],
            "Steps": [f"{size.steps:,}" for size in sizes],
            "FLOPs": [compact(size.flops) for size in sizes],
        }
        folders = Column("Folder", [*(copy.folder for copy in self.record.copies), "(the real runs)"], words=True)
        caption = "The FLOPs are of all runs, and the rest is the baseline's. lm report on a copy's folder says more."
        return Table("The copies", [folders, *(Column(*column) for column in columns.items())], caption)


def _is_plain(effect: Effect) -> bool:
    return effect.estimate.seeds > 0 and not (effect.flips or effect.level_lost or effect.baseline_lost)


def passes_over(size: Size) -> str:
    passes = f"{size.passes:.3g}"
    return f"{passes} {'pass' if passes == '1' else 'passes'} over {compact(size.text_tokens)} tokens"
