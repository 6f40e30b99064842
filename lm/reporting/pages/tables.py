"""The report's tables and sentences as plain text, worded once for the terminal, Markdown, HTML and W&B."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from lm.reporting.collecting.arms import Arm, Winner
from lm.reporting.collecting.factors import label, level_name, printable, shell_line, show
from lm.reporting.collecting.selection import describe
from lm.reporting.findings.effects import Effect
from lm.reporting.outputs.confirm import confirm_command
from lm.reporting.pages.cautions import cautions
from lm.reporting.pages.costs import ladder_table, next_rung_command, price, speedups, worth
from lm.reporting.pages.headline import answer, on_tokens
from lm.reporting.pages.setup import held_equal, scope, setup
from lm.reporting.pages.sharing import from_here, typed_path
from lm.reporting.pages.wording import NOTHING, Table, compact, fixed, interval, listing, signed
from lm.reporting.report import Report


@dataclass(frozen=True)
class Page:
    scope: str
    answer: list[str]  # a sentence per kind of verdict
    held_equal: str | None
    worth: list[str]  # the first few speed-ups
    cautions: list[str]
    winner: str | None
    generate_command: str | None
    confirm_command: str | None
    next_rung_command: str | None
    tables: dict[str, Table]  # without the empty ones, the most important first


def build_page(report: Report) -> Page:
    parts = report.parts
    keys = " and ".join(dict.fromkeys(part.by or "" for part in parts))
    averaged = "Effects, averaged over the other factors" if parts else "Effects"
    tables = {
        "effects_by": _effects(report, f"Effects at each level of {keys}", parts, method(report)),
        "effects": _effects(report, averaged, report.effects, "" if parts else method(report)),
        "speedups": speedups(report),
        "arms": _arms(report),
        "costs": _costs(report),
        "setup": setup(report),
        "ladder": ladder_table(report),
        "rates": _rates(report),
        "tuning": _tuning(report),
        "interactions": _interactions(report),
        "changes": _changes(report),
        "exceptions": _exceptions(report),
    }
    return Page(
        scope=scope(report),
        answer=list(map(printable, answer(report))),
        held_equal=held_equal(report),
        worth=worth(report),
        cautions=cautions(report),
        winner=_about_the_winner(report),
        generate_command=_generate_command(report, report.winner) if report.winner else None,
        confirm_command=confirm_command(report),
        next_rung_command=next_rung_command(report),
        tables={name: _as_text(table) for name, table in tables.items() if table.rows},
    )


def _as_text(table: Table) -> Table:
    """Keys and names are the user's too, not only their values."""
    columns, *rows = ([printable(cell) for cell in row] for row in (table.columns, *table.rows))
    return replace(table, title=printable(table.title), columns=columns, rows=rows)


def method(report: Report) -> str:
    allowed = ["the luck of the seeds"]
    allowed += ["the error of the timing"] * any(effect.estimate.timing_error for effect in report.effects)
    allowed += [f"the {report.looks} looks of seed=auto"] * (report.looks > 1)
    return (
        f"Differences are in {report.metric} validation {_unit(report)}, "
        "between runs of the same seed; negative is better. "
        "The 95% interval is where the true difference probably lies, "
        f"allowing for {listing(allowed)}. "
        "A verdict needs p below 0.05, and p also allows for the number of questions asked."
    )


def _unit(report: Report) -> str:
    return f"bits per byte {on_tokens(report)}".strip()


def _about_the_winner(report: Report) -> str | None:
    if not (report.best_arm and (winner := report.winner)):
        return None
    uneven = len({tuple(arm.scores) for arm in report.arms.values()}) > 1
    ranking = "Lowest mean, seed for seed" if uneven else "Lowest mean"
    whose = f"{ranking}: {_arm_name(report, report.best_arm)}. Its" if report.factors else "The"
    when = ""
    if winner.run.result and winner.step != winner.run.result.steps:
        when = (
            ", with earlier weights than its last"
            if winner.step is None
            else f", with the weights of step {winner.step:,}"
        )
    return f"{whose} best run is seed {winner.run.seed}, at {winner.score:.4f} {_unit(report)}{when}."


def _generate_command(report: Report, winner: Winner) -> str:
    model = typed_path(report, report.folder) / winner.run.name / winner.weights
    plugins = [word for plugin in from_here(winner.run.config["plugins"] or ()) for word in ("--plugin", str(plugin))]
    return shell_line(["lm", "generate", str(model), *plugins, "--prompt", "The"])


def _effects(report: Report, title: str, effects: Sequence[Effect], caption: str) -> Table:
    rows = [
        [
            effect.name + (f" at {level_name(effect.by, effect.at)}" if effect.by else ""),
            show(effect.baseline),
            effect.outcome,
            signed(effect.estimate.difference),
            interval(effect.estimate),
            _p_value(effect.p_adjusted),
            str(effect.estimate.seeds),
            price(report, effect),
            effect.note,
        ]
        for effect in effects
    ]
    columns = ["Change", "Against", "Verdict", "Difference", "95% interval", "p", "Seeds", "Price", "Note"]
    return Table(title + " (exploratory)" * bool(report.tuned), columns, rows, caption, (0, 1, 2, 7, 8))


def _p_value(p: float | None) -> str:
    return NOTHING if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def _arms(report: Report) -> Table:
    rows = []
    for arm in report.arms.values():
        losses = [run.training_loss for run in arm.runs if run.result and run.training_loss is not None]
        final, best = _score(replace(arm, metric="final")), fixed(replace(arm, metric="best").score)
        training = fixed(fmean(losses) if losses else None, 3)
        validation = fixed(replace(arm, metric="loss").score, 3)
        rows.append([_arm_name(report, arm), str(len(arm.runs)), final, best, training, validation])
        rows[-1] += [fixed(arm.mean("val_bpb"))] * report.trained
    columns = ["Arm", "n", "Final bits/byte", "Best bits/byte", "Training loss", "Validation loss"]
    caption = (
        "Means over the n seeds, ± their typical spread (one standard deviation). Losses are in nats per token; "
        "the training loss is over the last tenth of the run, and includes any dropout."
    )
    if report.trained:
        columns.append("All tokens")
        caption += f' The scores are {on_tokens(report)}. "All tokens" is the final bits per byte with the masked ones.'
    if len({tuple(arm.scores) for arm in report.arms.values()}) > 1:
        caption += " The arms ran different seeds, so compare them by the effects and not by these means."
    return Table("Arms", columns, rows, caption)


def _costs(report: Report) -> Table:
    rows = []
    for arm in report.arms.values():
        memory, tokens = arm.mean("peak_memory_bytes"), arm.mean("tokens")
        speed = tokens / arm.seconds if arm.timing and tokens and arm.seconds else arm.mean("tokens_per_second")
        sizes = arm.mean("parameters"), tokens, arm.mean("flops"), arm.seconds, arm.mean("flops_per_token"), speed
        costs = [*map(compact, sizes), compact(arm.mean("decode_tokens_per_second"))]
        rows.append([_arm_name(report, arm), *costs, NOTHING if memory is None else f"{memory / 2**20:,.0f}"])
    columns = ["Arm", "Params", "Tokens", "FLOPs", "Seconds", "FLOPs/token", "Train tok/s", "Decode tok/s", "Peak MiB"]
    timed = [bool(arm.timing) for arm in report.arms.values()]
    clock, turns = (
        "by the clock, so other work on the machine adds to them",
        "from steps timed in turns with the other arms",
    )
    source = turns if all(timed) else f"{turns} where there are some, and else {clock}" if any(timed) else clock
    return Table(
        "What a run costs", columns, rows, f"FLOPs are for training; decoding is on CPU. Seconds are {source}."
    )


def _arm_name(report: Report, arm: Arm) -> str:
    return arm.label + (f" (text {report.texts.index(arm.text) + 1})" if len(report.texts) > 1 else "")


def _score(arm: Arm) -> str:
    fates = {"diverged": arm.diverged, "crashed": arm.crashed, "unscored": arm.unscored}
    if arm.score is None:
        return " or ".join(fate for fate, count in fates.items() if count)
    spread = "" if arm.spread is None else f" ± {arm.spread:.4f}"
    marks = [f" ({count} {fate})" for fate, count in (fates | {"stopped early": arm.stopped_early}).items() if count]
    return f"{arm.score:.4f}{spread}{''.join(marks)}"


def _rates(report: Report) -> Table:
    rows = [
        [
            label(search.levels) or "all runs",
            show(search.rate),
            ", ".join(
                f"{show(rate)}: {'diverged' if bpb is None else fixed(bpb)}"
                for rate, bpb in sorted(search.trials, key=lambda trial: trial[0])
            ),
        ]
        for search in report.record.rates
    ]
    caption = (
        "Each arm's rate was chosen on another seed, and scored on a part of the training text that was held out. "
        "The choice saw neither the seeds nor the text that the verdicts use."
    )
    return Table("Learning rates", ["Arm", "Chosen", "Rates tried, with their bits per byte"], rows, caption, (0, 2))


def _tuning(report: Report) -> Table:
    chosen = {arm for arm in report.arms.values() if arm.score is not None}
    rows = [
        [label(arm.levels) or "all runs", label(arm.tuned), str(len(arm.runs)), _score(arm), "best" * (arm in chosen)]
        for tried in report.trials.values()
        for arm in tried
        if report.tuned
    ]
    columns = ["Arm", "Level", "n", f"{report.metric.capitalize()} bits/byte", "Chosen"]
    return Table("Tuning", columns, rows, "Levels are ranked seed for seed.", words=(0, 1, 4))


def _interactions(report: Report) -> Table:
    cells = {
        (found.first.name, found.second.name): signed(found.estimate.difference)
        + ("" if found.estimate.low is None else f" ({interval(found.estimate)})")
        for found in report.interactions
    }
    down, across = (list(dict.fromkeys(names[side] for names in cells)) for side in (0, 1))
    rows = [[first, *(cells.get((first, second), NOTHING) for second in across)] for first in down]
    caption = (
        "Both changes together, less the sum of each alone, with a 95% interval and no verdict. "
        "Near zero they simply add up; negative means better together."
    )
    return Table("Interactions", ["Together with", *across], rows, caption)


def _changes(report: Report) -> Table:
    rows = [
        [effect.name, ", ".join(f"{key} {show(old)} → {show(new)}" for key, (old, new) in changes.items())]
        for effect in report.effects
        if (changes := report.changes(effect))
    ]
    return Table("What each change sets", ["Change", "Keys"], rows, words=(0, 1))


def _exceptions(report: Report) -> Table:
    rows = [
        [describe(entry), entry.status, entry.detail, entry.name or NOTHING]
        for entry in sorted(report.entries, key=lambda entry: entry.status)
        if entry.status not in ("finished", "ladder") or (entry.status == "finished" and entry.detail)
    ]
    return Table(
        "Runs that diverged, crashed, stopped early or do not count",
        ["Run", "Status", "Why", "Folder"],
        rows,
        words=(0, 1, 2, 3),
    )
