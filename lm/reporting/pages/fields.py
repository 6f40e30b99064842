"""The fields that programs read in report.json, runs.csv and the data frames."""

import csv
import io
import itertools
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm.console import one_line
from lm.keys import as_typed
from lm.reporting.collecting.arms import Arm
from lm.reporting.collecting.selection import RunStatus
from lm.reporting.report import Report
from lm.reporting.statistics.verdicts import Effect
from lm.storage.records import ArmId

# runs.csv has these fields of result.json for each run, and report.json has each arm's mean.
AVERAGED = (
    *("best_val_bpb", "passes", "tokens_per_parameter", "counts_bpb", "counts_bpb_trained"),
    *("parameters", "non_embedding_parameters", "flops_per_token"),
    *("tokens_per_second", "decode_tokens_per_second", "peak_memory_bytes", "steps", "tokens", "flops"),
)
RESULT_COLUMNS = "val_bpb", "val_loss", *AVERAGED, "train_seconds", "stopped_early"
TRAINED_COLUMNS = {"val_bpb_trained": "final", "best_val_bpb_trained": "best", "val_loss_trained": "loss"}
ESTIMATE_FIELDS = "difference", "low", "high", "seeds"
QUESTION_FIELDS = "factor", "baseline", "level"
EFFECT_FIELDS = *QUESTION_FIELDS, *ESTIMATE_FIELDS, "p_adjusted", "verdict", "covers_text", "seeds_needed", "note"


def attributes(source: object, *names: str) -> dict[str, Any]:
    """Return the named attributes, with None for each that the source lacks."""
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
        "tries": report.tries,
        "best_try": report.finalists[1].levels if report.finalists else None,
        "confirmation": report.question.confirmation or None,
        "confirmed": report.confirmed,
        "factors": [{"name": f.name, "levels": f.levels, "tuned": f.name in report.tuned} for f in report.factors],
        "runs_folder": _runs_folder(report),
        **question_fields(report),
        "auto_seeds": report.question.auto_seeds,
        **effect_lists(report),
        "sign_flips": [effect_fields(part) for e in report.effects for parts in e.flips.values() for part in parts],
        "interactions": [
            {
                "factors": [first.factor, second.factor],
                "levels": [first.level, second.level],
                **attributes(found, *ESTIMATE_FIELDS),
            }
            for first, second, found in report.interactions
        ],
        "arms": [arm_fields(report, arm) for arm in report.arms.values()],
        "tuning": [arm_fields(report, arm) for tried in report.trials.values() for arm in tried if report.tuned],
        "ladders": [
            [{"multiple": multiple, **arm_fields(report, rung)} for multiple, rung in ladder.rungs.items()]
            for ladder in report.ladders
        ],
        "rates": list(map(asdict, report.record.rates)),
        "runs": [
            {"folder": entry.name, **attributes(entry, "levels", "seed", "status", "detail")}
            for entry in report.statuses
        ],
    }


def _runs_folder(report: Report) -> str | None:
    """Return the path from the report to its runs, or None if that would name private folders."""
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
    rows = [list(run_fields(report, RunStatus(None, ArmId(), None, "missing")))]
    for entry in report.statuses:
        typed = {name: one_line(as_typed(level)) for name, level in entry.levels.items()}
        rows.append(list((run_fields(report, entry) | typed).values()))
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in report.redact(rows))
    return text.getvalue()


def run_fields(report: Report, entry: RunStatus) -> dict[str, Any]:
    run = entry.run
    fields = {
        "folder": entry.name,
        **attributes(entry, "status", "seed"),
        **{factor.name: entry.levels.get(factor.name) for factor in report.factors},
        **attributes(run and run.result, *RESULT_COLUMNS),
        **{
            name: getattr(run and run.scores, score, None)
            for name, score in TRAINED_COLUMNS.items()
            if report.score.trained
        },
        **attributes(run and run.manifest, "created", "code_hash", "precision", "val_fingerprint"),
        "detail": entry.detail,
    }
    for name in report.measures:
        fields.setdefault(name, getattr(run and run.measures.get(name), "value", None))
    return fields


def effect_fields(effect: Effect) -> dict[str, Any]:
    fields = attributes(effect, "by", "at") if effect.by else {}
    fields |= attributes(effect, *EFFECT_FIELDS) | attributes(effect.estimate, *ESTIMATE_FIELDS)
    for side, ending in itertools.product(["level", "baseline"], ["diverged", "crashed"]):
        fields[f"{side}_{ending}"] = sum((loss.side, loss.ending) == (side, ending) for loss in effect.losses)
    return fields | {"verdict": effect.outcome}


def arm_fields(report: Report, arm: Arm) -> dict[str, Any]:
    trained = {
        "val_bpb_trained": arm.mean("scores.final"),
        "val_bpb_trained_std": arm.sd("scores.final"),
        "best_val_bpb_trained": arm.mean("scores.best"),
    }
    speedups = attributes(report.speedups.get(arm), "flops", "seconds")
    in_turns = report.timed_in_turns and arm.timing is not None
    return {
        "label": arm.label,
        "levels": arm.levels | arm.tuned,
        "n": len(arm.runs),
        **attributes(arm, "diverged", "crashed", "stopped_early", "score"),
        "val_bpb": arm.mean("val_bpb"),
        "val_bpb_std": arm.sd("val_bpb"),
        **(trained if report.score.trained else dict.fromkeys(trained)),
        **{name: arm.mean(name) for name in AVERAGED},
        "seconds": arm.seconds if in_turns else arm.mean("train_seconds"),
        "tokens_per_second": arm.timed_speed if in_turns else arm.mean("tokens_per_second"),
        "by_the_clock": ["decode_tokens_per_second", *([] if in_turns else ["seconds", "tokens_per_second"])],
        "lr": arm.runs[0].rate,
        **{f"speedup_{unit}": ratio and ratio._asdict() for unit, ratio in speedups.items()},
        "val_fingerprint": None if arm.runs[0].in_confirmation else arm.text,
        "runs": [run.name for run in arm.runs],
    }


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    if not isinstance(cell, str) or not cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")):
        return cell
    return cell if cell[1:].replace(".", "", 1).isdigit() else f"'{cell}"
