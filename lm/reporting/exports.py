"""The report for programs: report.json and runs.csv."""

import csv
import io
import math
from typing import Any

from lm.reporting.analysis import Report
from lm.reporting.arms import MEASURES, Arm
from lm.reporting.effects import Effect
from lm.reporting.factors import is_number, show
from lm.reporting.statistics import Estimate
from lm.reporting.tables import Page

FORMAT_VERSION = 1
RESULT_COLUMNS = ("val_bpb", "val_loss", *MEASURES, "steps", "tokens", "train_seconds")
MANIFEST_COLUMNS = ("created", "code_hash", "precision", "val_fingerprint")


def as_json(report: Report, page: Page) -> dict[str, Any]:
    winner = report.best_arm and report.winner
    content = {
        "name": report.name,
        "answer": " ".join(page.answer),
        "exploratory": bool(report.tuned),
        "factors": [{"name": f.name, "levels": f.levels, "tuned": f.name in report.tuned} for f in report.factors],
        "effects": [_effect(effect) for effect in report.effects],
        "interactions": [
            {
                "factors": [found.first.factor, found.second.factor],
                "levels": [found.first.level, found.second.level],
                **_estimate(found.estimate),
            }
            for found in report.interactions
        ],
        "arms": [_arm(arm) for arm in report.arms.values()],
        "tuning": [_arm(arm) for tried in report.trials.values() for arm in tried if report.tuned],
        "winner": winner and {"folder": winner.name, "val_bpb": winner.score, "command": page.generate_command},
        "confirm_command": page.confirm_command,
        "warnings": page.cautions,
        "runs": [
            {"folder": e.name, "levels": e.levels, "seed": e.seed, "status": e.status, "detail": e.detail}
            for e in report.entries
        ],
    }
    return _finite(content)


def as_csv(report: Report) -> str:
    names = [factor.name for factor in report.factors]
    rows: list[list[Any]] = [["folder", "status", "seed", *names, *RESULT_COLUMNS, *MANIFEST_COLUMNS, "detail"]]
    for entry in report.entries:
        levels = [show(entry.levels[name]) if name in entry.levels else None for name in names]
        results = [getattr(entry.run and entry.run.result, name, None) for name in RESULT_COLUMNS]
        origin = [getattr(entry.run and entry.run.manifest, name, None) for name in MANIFEST_COLUMNS]
        rows.append([entry.name, entry.status, entry.seed, *levels, *results, *origin, entry.detail])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _effect(effect: Effect) -> dict[str, Any]:
    return {
        "factor": effect.factor,
        "baseline": effect.baseline,
        "level": effect.level,
        **_estimate(effect.estimate),
        "p_adjusted": effect.p_adjusted,
        "verdict": effect.verdict,
        "seeds_needed": effect.seeds_needed,
        "level_diverged": len(effect.level_diverged) + len(effect.both_diverged),
        "baseline_diverged": len(effect.baseline_diverged) + len(effect.both_diverged),
        "note": effect.note,
    }


def _estimate(found: Estimate) -> dict[str, Any]:
    return {"difference": found.difference, "low": found.low, "high": found.high, "seeds": found.seeds}


def _arm(arm: Arm) -> dict[str, Any]:
    return {
        "label": arm.label,
        "levels": arm.levels | arm.tuned,
        "n": len(arm.runs),
        "diverged": arm.diverged,
        "val_bpb": arm.score,
        "val_bpb_std": arm.spread,
        **{measure: arm.mean(measure) for measure in MEASURES},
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
