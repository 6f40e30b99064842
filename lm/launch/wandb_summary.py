"""The report as a W&B run of its own, in the same group as the runs that it compares."""

import io
from pathlib import Path

from lm.reporting import Report
from lm.reporting.outputs.json_and_csv import as_json
from lm.reporting.pages.page import Page
from lm.reporting.pages.sharing import for_sharing
from lm.reporting.plots.figures import draw_plots
from lm.training.wandb_mirror import wandb_run


def log_summary(report: Report, folder: Path, *, mode: str, project: str, entity: str | None) -> None:
    name = folder.resolve().name
    names = {"name": f"{name} report", "group": name, "job_type": "report"}
    with wandb_run(mode=mode, project=project, entity=entity, folder=folder, **names) as run:
        if run is None:
            return
        import wandb
        from PIL import Image

        report = for_sharing(report)
        page = Page(report)
        tables = {
            f"report/{key}": wandb.Table(columns=[column.title for column in table.columns], data=[*table.rows])
            for key, table in page.tables.items()
        }
        for key, table in tables.items():
            table.bind_to_run(run, key, 0)  # else W&B also makes it an artifact, and records that by its absolute path
        plots = {
            f"report/{key}_plot": wandb.Image(Image.open(io.BytesIO(plot.images["png"])), caption=plot.caption)
            for key, plot in draw_plots(report, "png").items()
        }
        run.log(tables | plots)
        content = as_json(report, page)
        run.summary.update({key: content[key] for key in ("answer", "score", "effects", "effects_by", "warnings")})
