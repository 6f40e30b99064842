"""The report for programs: report.json and runs.csv."""

import csv
import io
import math
import os
from dataclasses import asdict, replace
from typing import Any

from lm.reporting.analysis import Report
from lm.reporting.arms import MEASURES, Arm
from lm.reporting.effects import Effect
from lm.reporting.factors import is_number, show
from lm.reporting.statistics import Estimate
from lm.reporting.tables import Page

FORMAT_VERSION = 1
RESULT_COLUMNS = ("val_bpb", "val_loss", *MEASURES, "steps", "tokens", "train_seconds", "flops", "stopped_early")
TRAINED_COLUMNS = "val_bpb_trained", "best_val_bpb_trained", "val_loss_trained"
EFFECT_FIELDS = (
    *("factor", "baseline", "level", "difference", "low", "high", "seeds", "p_adjusted", "verdict", "negligible"),
    *("seeds_needed", "level_diverged", "baseline_diverged", "note"),
)
MANIFEST_COLUMNS = ("created", "code_hash", "precision", "val_fingerprint")


def as_json(report: Report, page: Page) -> dict[str, Any]:
    """`effects` and `effects_by` are always about final scores on all tokens, as their readers expect."""
    winner, final = report.winner, report.on_scores("final", trained=False)
    best = report.metric == "best"
    content = {
        "name": report.name,
        "answer": " ".join(page.answer),
        "exploratory": bool(report.tuned),
        "factors": [{"name": f.name, "levels": f.levels, "tuned": f.name in report.tuned} for f in report.factors],
        "runs_folder": os.path.relpath(report.folder, report.out or report.folder),
        "metric": report.metric,
        "score": report.score_name,
        "margin": report.margin,
        "by": report.by,
        "auto_seeds": report.record.question.auto_seeds,
        **_effect_lists("", final),
        **_effect_lists("_best", report.on_scores("best", trained=False) if best else None),
        **_effect_lists("_trained", report.on_scores("final", trained=True) if report.trained else None),
        **_effect_lists("_best_trained", report if best and report.trained else None),
        "sign_flips": [
            effect_fields(part) for effect in report.effects for flip in effect.flips for part in flip.parts
        ],
        "interactions": [
            {
                "factors": [found.first.factor, found.second.factor],
                "levels": [found.first.level, found.second.level],
                **_estimate(found.estimate),
            }
            for found in final.interactions
        ],
        "arms": [arm_fields(report, arm) for arm in report.arms.values()],
        "tuning": [arm_fields(report, arm) for tried in report.trials.values() for arm in tried if report.tuned],
        "ladders": [
            [{"multiple": multiple, **arm_fields(report, rung)} for multiple, rung in ladder.rungs.items()]
            for ladder in dict.fromkeys(report.ladders.values())
        ],
        "rates": [asdict(search) for search in report.record.rates],
        "winner": winner
        and winner.result
        and {
            "folder": winner.name,
            "val_bpb": winner.result.val_bpb,
            "val_bpb_trained": winner.result.val_bpb_trained,
            "command": page.generate_command,
        },
        "confirm_command": page.confirm_command,
        "warnings": page.cautions,
        "runs": [
            {"folder": e.name, "levels": e.levels, "seed": e.seed, "status": e.status, "detail": e.detail}
            for e in report.entries
        ],
    }
    return _finite(content)


def _effect_lists(suffix: str, report: Report | None) -> dict[str, Any]:
    return {
        name + suffix: report and list(map(effect_fields, getattr(report, name))) for name in ("effects", "effects_by")
    }


def _result_columns(report: Report) -> tuple[str, ...]:
    return RESULT_COLUMNS + TRAINED_COLUMNS * report.masks


def as_csv(report: Report) -> str:
    names = [factor.name for factor in report.factors]
    columns = ["folder", "status", "seed", *names, *_result_columns(report), *MANIFEST_COLUMNS, "detail"]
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
        | {name: getattr(entry.run and entry.run.result, name, None) for name in _result_columns(report)}
        | {name: getattr(entry.run and entry.run.manifest, name, None) for name in MANIFEST_COLUMNS}
        | {"detail": entry.detail}
        for entry in report.entries
    ]


def effect_fields(effect: Effect) -> dict[str, Any]:
    return {
        **({"by": effect.by, "at": effect.at} if effect.by else {}),
        "factor": effect.factor,
        "baseline": effect.baseline,
        "level": effect.level,
        **_estimate(effect.estimate),
        "p_adjusted": effect.p_adjusted,
        "verdict": effect.verdict,
        "negligible": effect.negligible,
        "seeds_needed": effect.seeds_needed,
        "level_diverged": len(effect.level_diverged) + len(effect.both_diverged),
        "baseline_diverged": len(effect.baseline_diverged) + len(effect.both_diverged),
        "note": effect.note,
    }


def _estimate(found: Estimate) -> dict[str, Any]:
    return {"difference": found.difference, "low": found.low, "high": found.high, "seeds": found.seeds}


def arm_fields(report: Report, arm: Arm) -> dict[str, Any]:
    final = replace(arm, metric="final", trained=False)
    trained = replace(final, trained=True) if all(run.result.masked for run in arm.runs if run.result) else None
    worth = report.speedups.get(arm.cell) if report.arms[arm.cell] is arm else None
    return {
        "label": arm.label,
        "levels": arm.levels | arm.tuned,
        "n": len(arm.runs),
        "diverged": arm.diverged,
        "val_bpb": final.score,
        "val_bpb_std": final.spread,
        "val_bpb_trained": trained and trained.score,
        "val_bpb_trained_std": trained and trained.spread,
        "best_val_bpb_trained": trained and arm.mean("best_val_bpb_trained"),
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
