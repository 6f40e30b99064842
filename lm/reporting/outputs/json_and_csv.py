"""The report for programs: report.json and runs.csv."""

import csv
import io
import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lm.reporting.collecting.arms import MEASURES, Arm
from lm.reporting.collecting.factors import is_number, show
from lm.reporting.collecting.stored_runs import StoredRun
from lm.reporting.findings.effects import Effect
from lm.reporting.pages.tables import Page
from lm.reporting.report import Report
from lm.reporting.statistics.t_test import Estimate

FORMAT_VERSION = 2
RESULT_COLUMNS = ("val_bpb", "val_loss", *MEASURES, "steps", "tokens", "train_seconds", "flops", "stopped_early")
TRAINED_COLUMNS = "val_bpb_trained", "best_val_bpb_trained", "val_loss_trained"  # in the order of a run's scores
EFFECT_FIELDS = (
    *("factor", "baseline", "level", "difference", "low", "high", "seeds", "p_adjusted", "verdict", "seeds_needed"),
    *("level_diverged", "baseline_diverged", "level_crashed", "baseline_crashed", "note"),
)
MANIFEST_COLUMNS = ("created", "code_hash", "precision", "val_fingerprint")


def as_json(report: Report, page: Page) -> dict[str, Any]:
    content = {
        "name": report.name,
        "answer": " ".join(page.answer),
        "exploratory": bool(report.tuned),
        "factors": [{"name": f.name, "levels": f.levels, "tuned": f.name in report.tuned} for f in report.factors],
        "runs_folder": _runs_folder(report),
        "metric": report.metric,
        "score": report.score_name,
        "margin": report.margin,
        "by": report.by,
        "auto_seeds": report.record.question.auto_seeds,
        "effects": list(map(effect_fields, report.effects)),
        "effects_by": list(map(effect_fields, report.effects_by)),
        "sign_flips": [
            effect_fields(part) for effect in report.effects for flip in effect.flips for part in flip.parts
        ],
        "interactions": [
            {
                "factors": [found.first.factor, found.second.factor],
                "levels": [found.first.level, found.second.level],
                **_estimate(found.estimate),
            }
            for found in report.interactions
        ],
        "arms": [arm_fields(report, arm) for arm in report.arms.values()],
        "tuning": [arm_fields(report, arm) for tried in report.trials.values() for arm in tried if report.tuned],
        "ladders": [
            [{"multiple": multiple, **arm_fields(report, rung)} for multiple, rung in ladder.rungs.items()]
            for ladder in dict.fromkeys(report.ladders.values())
        ],
        "rates": [asdict(search) for search in report.record.rates],
        "winner": _winner(report, page),
        "confirm_command": page.confirm_command,
        "warnings": page.cautions,
        "runs": [
            {"folder": e.name, "levels": e.levels, "seed": e.seed, "status": e.status, "detail": e.detail}
            for e in report.entries
        ],
    }
    return _finite(content)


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
    names = [factor.name for factor in report.factors]
    trained = TRAINED_COLUMNS if report.trained else ()
    columns = ["folder", "status", "seed", *names, *RESULT_COLUMNS, *trained, *MANIFEST_COLUMNS, "detail"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    for entry, row in zip(report.entries, run_rows(report), strict=True):
        row |= {name: show(level) for name, level in entry.levels.items()}
        writer.writerow(_inert(row[column]) for column in columns)
    return text.getvalue()


def run_rows(report: Report) -> list[dict[str, Any]]:
    return [
        {"folder": entry.name, "status": entry.status, "seed": entry.seed}
        | {factor.name: entry.levels.get(factor.name) for factor in report.factors}
        | {name: getattr(entry.run and entry.run.result, name, None) for name in RESULT_COLUMNS}
        | (_trained_scores(entry.run) if report.trained else {})
        | {name: getattr(entry.run and entry.run.manifest, name, None) for name in MANIFEST_COLUMNS}
        | {"detail": entry.detail}
        for entry in report.entries
    ]


def _trained_scores(run: StoredRun | None) -> dict[str, float | None]:
    return dict(zip(TRAINED_COLUMNS, run.scores, strict=True)) if run and run.scores else dict.fromkeys(TRAINED_COLUMNS)


def effect_fields(effect: Effect) -> dict[str, Any]:
    return {
        **({"by": effect.by, "at": effect.at} if effect.by else {}),
        "factor": effect.factor,
        "baseline": effect.baseline,
        "level": effect.level,
        **_estimate(effect.estimate),
        "p_adjusted": effect.p_adjusted,
        "verdict": effect.outcome,
        "seeds_needed": effect.seeds_needed,
        "level_diverged": sum(loss.crash is None for loss in effect.level_losses),
        "baseline_diverged": sum(loss.crash is None for loss in effect.baseline_losses),
        "level_crashed": sum(loss.crash is not None for loss in effect.level_losses),
        "baseline_crashed": sum(loss.crash is not None for loss in effect.baseline_losses),
        "note": effect.note,
    }


def _estimate(found: Estimate) -> dict[str, Any]:
    return {"difference": found.difference, "low": found.low, "high": found.high, "seeds": found.seeds}


def arm_fields(report: Report, arm: Arm) -> dict[str, Any]:
    on_all_tokens = [run.result.val_bpb for run in arm.runs if run.result]
    final = replace(arm, metric="final")
    worth = report.speedups.get(arm.cell) if report.arms[arm.cell] is arm else None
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
        **{measure: arm.mean(measure) for measure in MEASURES},
        **{measure: arm.mean(measure) for measure in ("steps", "tokens", "flops")},
        "seconds": arm.seconds,
        "lr": arm.runs[0].rate,
        "stopped_early": arm.stopped_early,
        "speedup_flops": asdict(worth.flops) if worth and worth.flops else None,
        "speedup_seconds": asdict(worth.seconds) if worth and worth.seconds else None,
        "val_fingerprint": arm.text,
        "runs": [run.name for run in arm.runs],
    }


def _finite(value: Any) -> Any:
    """JSON has no infinity, but a level can be one."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if is_number(value) and not math.isfinite(value) else value


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    if not isinstance(cell, str) or not cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")):
        return cell
    return cell if cell[1:].replace(".", "", 1).isdigit() else f"'{cell}"
