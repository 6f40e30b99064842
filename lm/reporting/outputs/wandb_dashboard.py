"""A saved W&B workspace for a sweep: curves by arm, stability, speed, and the factors side by side."""

import os
import re
from pathlib import Path
from typing import Any

from lm.console import say
from lm.errors import UserError, import_extra
from lm.reporting import Report, analyse
from lm.reporting.collecting.factors import is_bundle
from lm.storage import metrics

TIMEOUT_SECONDS = 15

# Each panel's title, x and y; None is the report's score. W&B's own step counts rows, so no panel uses it.
CURVES: dict[str, list[tuple[str, str, str | None]]] = {
    "Quality": [
        ("Bits per byte by tokens", metrics.TOKENS, None),
        ("Bits per byte by clock time", metrics.SECONDS, None),
        ("Training loss", metrics.STEP, metrics.TRAIN_LOSS),
    ],
    "Stability": [
        ("Gradient norm", metrics.STEP, metrics.GRAD_NORM),
        ("Largest attention logit", metrics.STEP, metrics.MAX_ATTENTION_LOGIT),
        ("z-loss term", metrics.STEP, metrics.Z_TERM),
        ("Learning rate", metrics.STEP, metrics.LEARNING_RATE),
    ],
    "Speed": [
        ("Tokens per second, by the clock", metrics.STEP, metrics.TOKENS_PER_SECOND),
        ("Peak memory (MiB)", metrics.STEP, metrics.PEAK_MEMORY),
    ],
}


def build_workspace(folder: Path | None = None, *, project: str = "lm", entity: str = "") -> Any:
    """Build it for the sweep in `folder`, or for every training run of the project. This needs no server."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import_extra("wandb_workspaces", "dashboard")
    import wandb_workspaces.reports.v2 as wr
    import wandb_workspaces.workspaces as ws

    bands: Any = {"groupby": wr.Config("arm"), "groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}
    report = analyse(folder) if folder else None
    score = _logged_score(report)
    panels: dict[str, list[Any]] = {
        section: [wr.LinePlot(title=title, x=x, y=[drawn], **bands) for title, x, y in curves if (drawn := y or score)]
        for section, curves in CURVES.items()
    }
    columns: list[Any] = [*map(wr.Config, _factor_columns(report)), wr.Config("seed")]
    if score:
        axes = [wr.ParallelCoordinatesPlotColumn(metric=column) for column in (*columns, wr.SummaryMetric(score))]
        panels["Factors"] = [wr.ParallelCoordinatesPlot(title="From factors to bits per byte", columns=axes)]

    sweep = report.name if report else None
    filters = "Metric('JobType') == 'train'" + (f" and Metric('Group') == {_literal(sweep)}" if sweep else "")
    return ws.Workspace(
        entity=entity,
        project=project,
        name="lm: " + re.sub(r"[^\w .-]", "_", sweep or "all runs"),  # W&B refuses symbols in a name
        sections=[ws.Section(name=name, panels=panels[name], is_open=True) for name in panels],
        settings=ws.WorkspaceSettings(x_axis=metrics.STEP, max_runs=50),
        runset_settings=ws.RunsetSettings(filters=filters),
    )


def outline(workspace: Any) -> str:
    lines = [f'Workspace "{workspace.name}" in project {workspace.project}']
    lines += [f"{section.name}: {'; '.join(panel.title for panel in section.panels)}" for section in workspace.sections]
    return "\n".join(lines)


def save_workspace(workspace: Any) -> str:
    """Save it as a new view, under the user's default entity if it names none, and return its address."""
    import wandb

    try:
        wandb.setup(wandb.Settings(silent=True))
        if not wandb.login(prompt=False, verify=False):
            raise UserError(
                "You are not logged in to W&B, or WANDB_MODE keeps it offline. "
                "Run `wandb login`, or add --dry-run to see the panels."
            )
        api = wandb.Api(timeout=TIMEOUT_SECONDS)
        workspace.entity = workspace.entity or api.default_entity
        return workspace.save().url
    except UserError:
        raise
    except Exception as error:  # W&B's transport errors share no base class
        raise UserError(
            f"W&B did not save the dashboard: {' '.join(str(error).split())}\n"
            f"Check the connection and `wandb login`, and that project {workspace.project} exists: "
            "`wandb sync` creates it from offline runs."
        ) from error


def _logged_score(report: Report | None) -> str | None:
    """Return the logged metric that holds the report's bits per byte, or None if there is none."""
    if report and (report.score.masks_differ or not all(run.scores for run in report.runs if run.result)):
        say("No panel shows the score, since these runs log none on the tokens that all arms train on. See the report.")
        return None
    is_masked = report and any(run.logged(metrics.VAL_BPB_TRAINED) for run in report.runs)
    return metrics.VAL_BPB_TRAINED if is_masked else metrics.VAL_BPB


def _factor_columns(report: Report | None) -> list[str]:
    if report is None:
        return ["arm"]
    if report.record.jobs:
        return [f"factors.{axis.replace('.', '_')}" for axis in report.record.axes]
    # Runs that were started one by one log no factors, only their config.
    followers = [key for effect in report.effects for key in report.confounders(effect)]
    return list(dict.fromkeys([*(f.name for f in report.factors if not is_bundle(f.name)), *followers]))


def _literal(text: str) -> str:
    """Quote text for a filter. W&B reads one as Python after its "=", "<" and ">" are rewritten, even inside quotes."""
    return "'" + "".join(char if char.isalnum() else f"\\U{ord(char):08x}" for char in text) + "'"
