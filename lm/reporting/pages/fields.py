"""The measures of a run, and the fields that programs read in report.json, runs.csv and the data frames."""

import csv
import io
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lm.console import one_line
from lm.keys import as_typed
from lm.reporting.collecting.arms import Arm
from lm.reporting.collecting.selection import RunStatus
from lm.reporting.pages.document import NOTHING, compact
from lm.reporting.report import Report
from lm.reporting.statistics.verdicts import Effect
from lm.storage.records import ArmId


@dataclass(frozen=True)
class Measure:
    """A field of result.json. runs.csv has it for each run, and report.json has each arm's mean."""

    field: str
    title: str | None = None  # of its column in "What a run costs", if it has one
    place: int = 0  # of that column
    in_latex: bool = False
    shown: Callable[[float], str] = compact
    timed: Callable[[Arm], float | None] | None = None  # for a time or a speed: from steps that were timed in turns
    clock_title: str | None = None  # where they were not; without it, there is no column then

    def cell(self, arm: Arm, in_turns: bool) -> dict[str, str]:
        """Its column's title and the arm's value, or nothing if it has no column."""
        title = self.clock_title if self.timed and not in_turns else self.title
        value = self.timed(arm) if self.timed and in_turns else arm.mean(self.field)
        return {title: NOTHING if value is None else self.shown(value)} if title else {}


SECONDS = Measure(
    "train_seconds", "Seconds", place=4, in_latex=True, timed=lambda arm: arm.seconds, clock_title="Clock seconds"
)

# A line here adds a column to the terminal, the documents, W&B, runs.csv, report.json and the data frames.
MEASURES = (
    Measure("best_val_bpb"),
    Measure("passes"),
    Measure("tokens_per_parameter"),
    Measure("counts_bpb"),
    Measure("counts_bpb_trained"),
    Measure("parameters", "Params", place=1, in_latex=True),
    Measure("non_embedding_parameters"),
    Measure("flops_per_token", "FLOPs/token", place=5),
    Measure("tokens_per_second", "Train tok/s", place=6, timed=lambda arm: arm.timed_speed),
    Measure("decode_tokens_per_second"),
    Measure("peak_memory_bytes", "Peak MiB", place=8, shown=lambda size: f"{size / 2**20:,.0f}"),
    Measure("steps"),
    Measure("tokens", "Tokens", place=2, in_latex=True),
    SECONDS,
    Measure("flops", "FLOPs", place=3, in_latex=True),
)


RESULT_COLUMNS = "val_bpb", "val_loss", *(measure.field for measure in MEASURES), "stopped_early"
TRAINED_COLUMNS = {"val_bpb_trained": "final", "best_val_bpb_trained": "best", "val_loss_trained": "loss"}
MANIFEST_COLUMNS = "created", "code_hash", "precision", "val_fingerprint"
ESTIMATE_FIELDS = "difference", "low", "high", "seeds"
QUESTION_FIELDS = "factor", "baseline", "level"
LOSS_FIELDS = "level_diverged", "baseline_diverged", "level_crashed", "baseline_crashed"
VERDICT_FIELDS = "p_adjusted", "verdict", "covers_text", "seeds_needed"
EFFECT_FIELDS = *QUESTION_FIELDS, *ESTIMATE_FIELDS, *VERDICT_FIELDS, *LOSS_FIELDS, "note"


def attributes(source: object, *names: str) -> dict[str, Any]:
    """Those that it lacks are None."""
    return {name: getattr(source, name, None) for name in names}


def question_fields(report: Report) -> dict[str, Any]:
    return {"score": report.score.name, "better": report.score.better, **attributes(report, "metric", "margin", "by")}


def effect_lists(report: Report) -> dict[str, Any]:
    return {
        "effects": list(map(effect_fields, report.effects)),
        "effects_by": list(map(effect_fields, report.effects_by)),
    }


def report_fields(report: Report) -> dict[str, Any]:
    return {
        "name": report.name,
        "exploratory": report.exploratory,
        "tries": report.tries.count,
        "best_try": report.finalists[1].levels if report.finalists else None,
        "confirmation": report.record.question.confirmation or None,
        "confirmed": report.confirmed,
        "factors": [{"name": f.name, "levels": f.levels, "tuned": f.name in report.tuned} for f in report.factors],
        "runs_folder": _runs_folder(report),
        **question_fields(report),
        "auto_seeds": report.record.question.auto_seeds,
        **effect_lists(report),
        "sign_flips": [effect_fields(part) for e in report.effects for parts in e.flips.values() for part in parts],
        "interactions": [
            {
                "factors": [found.first.factor, found.second.factor],
                "levels": [found.first.level, found.second.level],
                **attributes(found.estimate, *ESTIMATE_FIELDS),
            }
            for found in report.interactions
        ],
        "arms": [arm_fields(report, arm) for arm in report.arms.values()],
        "tuning": [arm_fields(report, arm) for tried in report.trials.values() for arm in tried if report.tuned],
        "ladders": [
            [{"multiple": multiple, **arm_fields(report, rung)} for multiple, rung in ladder.rungs.items()]
            for ladder in report.ladders
        ],
        "rates": list(map(asdict, report.record.rates)),
        "runs": [
            {"folder": run_status.name, **attributes(run_status, "levels", "seed", "status", "detail")}
            for run_status in report.statuses
        ],
    }


def _runs_folder(report: Report) -> str | None:
    """None where the way there would name private folders."""
    ends = [path.resolve() for path in (report.folder, report.out or report.folder)]
    way = os.path.relpath(*ends)
    is_direct = len([part for part in Path(way).parts if part != ".."]) <= 1
    return way if is_direct or all(end.is_relative_to(Path.cwd()) for end in ends) else None


def winner_fields(report: Report, command: str | None) -> dict[str, Any] | None:
    if not (winner := report.winner):
        return None
    return {
        "folder": winner.run.name,
        "model": (winner.run.name / winner.weights).as_posix(),
        "step": winner.step,
        "val_bpb": None if report.score.trained else winner.score,
        "val_bpb_trained": winner.score if report.score.trained else None,
        "command": command,
    }


def as_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, report.redact(run_fields(report, RunStatus(None, ArmId(), None, "missing")))))
    for run_status in report.statuses:
        typed = {name: one_line(as_typed(level)) for name, level in run_status.levels.items()}
        writer.writerow(map(_inert, report.redact(run_fields(report, run_status) | typed).values()))
    return text.getvalue()


def run_fields(report: Report, run_status: RunStatus) -> dict[str, Any]:
    run = run_status.run
    return {
        "folder": run_status.name,
        "status": run_status.status,
        "seed": run_status.seed,
        **{factor.name: run_status.levels.get(factor.name) for factor in report.factors},
        **attributes(run and run.result, *RESULT_COLUMNS),
        **{
            name: getattr(run and run.scores, score, None)
            for name, score in TRAINED_COLUMNS.items()
            if report.score.trained
        },
        **{name: getattr(run and run.measures.get(name), "value", None) for name in report.measures},
        **attributes(run and run.manifest, *MANIFEST_COLUMNS),
        "detail": run_status.detail,
    }


def effect_fields(effect: Effect) -> dict[str, Any]:
    fields = attributes(effect, "by", "at") if effect.by else {}
    fields |= attributes(effect, *EFFECT_FIELDS) | attributes(effect.estimate, *ESTIMATE_FIELDS)
    for side, losses in ("level", effect.level_losses), ("baseline", effect.baseline_losses):
        for ending in "diverged", "crashed":
            fields[f"{side}_{ending}"] = sum(loss.ending == ending for loss in losses)
    return fields | {"verdict": effect.outcome}


def arm_fields(report: Report, arm: Arm) -> dict[str, Any]:
    trained = {
        "val_bpb_trained": arm.mean("final", of="scores"),
        "val_bpb_trained_std": arm.sd("final", of="scores"),
        "best_val_bpb_trained": arm.mean("best", of="scores"),
    }
    worth = report.speedups.get(arm)
    in_turns = report.timed_in_turns and arm.timing is not None
    return {
        "label": arm.label,
        "levels": arm.levels | arm.tuned,
        "n": len(arm.runs),
        "diverged": arm.diverged,
        "crashed": arm.crashed,
        "val_bpb": arm.mean("val_bpb"),
        "val_bpb_std": arm.sd("val_bpb"),
        "score": arm.score,
        **(trained if report.score.trained else dict.fromkeys(trained)),
        **{measure.field: arm.mean(measure.field) for measure in MEASURES if measure.field != "train_seconds"},
        "seconds": arm.seconds if in_turns else arm.mean("train_seconds"),
        "tokens_per_second": arm.timed_speed if in_turns else arm.mean("tokens_per_second"),
        "by_the_clock": ["decode_tokens_per_second", *([] if in_turns else ["seconds", "tokens_per_second"])],
        "lr": arm.runs[0].rate,
        "stopped_early": arm.stopped_early,
        "speedup_flops": asdict(worth.flops) if worth and worth.flops else None,
        "speedup_seconds": asdict(worth.seconds) if worth and worth.seconds else None,
        "val_fingerprint": None if arm.runs[0].in_confirmation else arm.text,
        "runs": [run.name for run in arm.runs],
    }


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    if not isinstance(cell, str) or not cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")):
        return cell
    return cell if cell[1:].replace(".", "", 1).isdigit() else f"'{cell}"
