"""The report for programs: report.json and runs.csv."""

import csv
import io
import json
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lm.console import one_line
from lm.keys import as_typed
from lm.reporting.collecting.arms import Arm
from lm.reporting.collecting.selection import Fate
from lm.reporting.findings.effects import Effect
from lm.reporting.pages.columns import MEASURES
from lm.reporting.pages.page import Page
from lm.reporting.report import Report
from lm.storage.arm_id import ArmId

FORMAT_VERSION = 2
RESULT_COLUMNS = "val_bpb", "val_loss", *(measure.field for measure in MEASURES), "stopped_early"
TRAINED_COLUMNS = {"val_bpb_trained": "final", "best_val_bpb_trained": "best", "val_loss_trained": "loss"}
MANIFEST_COLUMNS = "created", "code_hash", "precision", "val_fingerprint"
EFFECT_FIELDS: dict[str, Callable[[Effect], Any]] = {
    "factor": lambda effect: effect.factor,
    "baseline": lambda effect: effect.baseline,
    "level": lambda effect: effect.level,
    "difference": lambda effect: effect.estimate.difference,
    "low": lambda effect: effect.estimate.low,
    "high": lambda effect: effect.estimate.high,
    "seeds": lambda effect: effect.estimate.seeds,
    "p_adjusted": lambda effect: effect.p_adjusted,
    "verdict": lambda effect: effect.outcome,
    "covers_text": lambda effect: effect.covers_text,
    "seeds_needed": lambda effect: effect.seeds_needed,
    "level_diverged": lambda effect: sum(loss.crash is None for loss in effect.level_losses),
    "baseline_diverged": lambda effect: sum(loss.crash is None for loss in effect.baseline_losses),
    "level_crashed": lambda effect: sum(loss.crash is not None for loss in effect.level_losses),
    "baseline_crashed": lambda effect: sum(loss.crash is not None for loss in effect.baseline_losses),
    "note": lambda effect: effect.note,
}


def as_json(report: Report, page: Page) -> dict[str, Any]:
    content = {
        "name": report.name,
        "answer": " ".join(page.answer),
        "exploratory": report.exploratory,
        "tries": report.tries.count,
        "best_try": report.finalists[1].levels if report.finalists else None,
        "confirmation": report.record.question.confirmation or None,
        "confirmed": report.confirmed,
        "factors": [{"name": f.name, "levels": f.levels, "tuned": f.name in report.tuned} for f in report.factors],
        "runs_folder": _runs_folder(report),
        "metric": report.metric,
        "score": report.score_name,
        "margin": report.margin,
        "by": report.by,
        "auto_seeds": report.record.question.auto_seeds,
        "effects": list(map(effect_fields, report.effects)),
        "effects_by": list(map(effect_fields, report.effects_by)),
        "sign_flips": [effect_fields(part) for e in report.effects for parts in e.flips.values() for part in parts],
        "interactions": [
            {
                "factors": [found.first.factor, found.second.factor],
                "levels": [found.first.level, found.second.level],
                **{name: getattr(found.estimate, name) for name in ("difference", "low", "high", "seeds")},
            }
            for found in report.interactions
        ],
        "arms": [arm_fields(report, arm) for arm in report.arms.values()],
        "tuning": [arm_fields(report, arm) for tried in report.trials.values() for arm in tried if report.tuned],
        "ladders": [
            [{"multiple": multiple, **arm_fields(report, rung)} for multiple, rung in ladder.rungs.items()]
            for ladder in report.ladders
        ],
        "versions": [
            {
                **{name: getattr(edit.version, name) for name in ("factor", "level", "number")},
                "latest": edit.version.is_latest,
                "diff": edit.lines,
            }
            for edit in page.edits
        ],
        "rates": [asdict(search) for search in report.record.rates],
        "winner": _winner(report, page),
        "confirm_command": page.confirm_command,
        "warnings": page.cautions,
        "runs": [
            {"folder": f.name, "levels": f.levels, "seed": f.seed, "status": f.status, "detail": f.detail}
            for f in report.fates
        ],
    }
    return plain_json(content)


def plain_json(content: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, but a level can be one."""
    return json.loads(json.dumps(content), parse_constant=lambda name: str(float(name)))


def _runs_folder(report: Report) -> str | None:
    """None where the way there would name private folders."""
    ends = [path.resolve() for path in (report.folder, report.out or report.folder)]
    way = os.path.relpath(*ends)
    is_direct = len([part for part in Path(way).parts if part != ".."]) <= 1
    return way if is_direct or all(end.is_relative_to(Path.cwd()) for end in ends) else None


def _winner(report: Report, page: Page) -> dict[str, Any] | None:
    if not (winner := report.winner):
        return None
    return {
        "folder": winner.run.name,
        "model": (winner.run.name / winner.weights).as_posix(),
        "step": winner.step,
        "val_bpb": None if report.trained else winner.score,
        "val_bpb_trained": winner.score if report.trained else None,
        "command": page.generate_command,
    }


def as_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, run_fields(report, Fate(None, ArmId(), None, "missing"))))
    for fate in report.fates:
        typed = {name: one_line(as_typed(level)) for name, level in fate.levels.items()}
        writer.writerow(_inert(typed.get(name, cell)) for name, cell in run_fields(report, fate).items())
    return text.getvalue()


def run_fields(report: Report, fate: Fate) -> dict[str, Any]:
    run = fate.run
    return {
        "folder": fate.name,
        "status": fate.status,
        "seed": fate.seed,
        **{factor.name: fate.levels.get(factor.name) for factor in report.factors},
        **{name: getattr(run and run.result, name, None) for name in RESULT_COLUMNS},
        **{name: getattr(run and run.scores, score, None) for name, score in TRAINED_COLUMNS.items() if report.trained},
        **{name: getattr(run and run.manifest, name, None) for name in MANIFEST_COLUMNS},
        "detail": fate.detail,
    }


def effect_fields(effect: Effect) -> dict[str, Any]:
    where = {"by": effect.by, "at": effect.at} if effect.by else {}
    return where | {name: read(effect) for name, read in EFFECT_FIELDS.items()}


def arm_fields(report: Report, arm: Arm) -> dict[str, Any]:
    on_all_tokens = [run.result.val_bpb for run in arm.runs if run.result]
    final = replace(arm, metric="final")
    worth = report.speedups.get(arm)
    in_turns = report.timed_in_turns and arm.timing is not None
    return {
        "label": arm.label,
        "levels": arm.levels | arm.tuned,
        "n": len(arm.runs),
        "diverged": arm.diverged,
        "crashed": arm.crashed,
        "val_bpb": fmean(on_all_tokens) if on_all_tokens else None,
        "val_bpb_std": stdev(on_all_tokens) if len(on_all_tokens) > 1 else None,
        "val_bpb_trained": final.score if report.trained else None,
        "val_bpb_trained_std": final.spread if report.trained else None,
        "best_val_bpb_trained": replace(arm, metric="best").score if report.trained else None,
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
