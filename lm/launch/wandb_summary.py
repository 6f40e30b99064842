"""A sweep's answer as a W&B run of its own, with its tables and plots."""

import io
from collections.abc import Mapping
from typing import Any

from lm.reporting import Report
from lm.reporting.forecast import Forecast
from lm.reporting.outputs.forecast import forecast_json
from lm.reporting.outputs.json_and_csv import as_json
from lm.reporting.pages.columns import Table
from lm.reporting.pages.forecast import ForecastPage
from lm.reporting.pages.page import Page
from lm.reporting.pages.sharing import for_sharing
from lm.reporting.plots.figures import Plot, draw_plots, draw_scales
from lm.schema import WandbConfig
from lm.training.wandb_mirror import wandb_run

SUMMARY_FIELDS = "answer", "score", "effects", "effects_by", "warnings"


def log_summary(answer: Report | Forecast, config: WandbConfig) -> None:
    name = answer.name
    names = {"name": f"{name} report", "group": name, "job_type": "report"}
    with wandb_run(
        mode=config.mode, project=config.project, entity=config.entity, folder=answer.folder, **names
    ) as run:
        if run is None:
            return
        if isinstance(answer, Forecast):
            forecast_page = ForecastPage(answer)
            _log(run, forecast_page.tables, draw_scales(forecast_page.forecast, "png"), forecast_json(forecast_page))
        else:
            report = for_sharing(answer)
            page = Page(report)
            _log(run, page.tables, draw_plots(report, "png"), as_json(report, page))


def _log(run: Any, tables: Mapping[str, Table], plots: Mapping[str, Plot], content: Mapping[str, Any]) -> None:
    import wandb
    from PIL import Image

    logged = {
        f"report/{key}": wandb.Table(columns=[column.title for column in table.columns], data=[*table.rows])
        for key, table in tables.items()
    }
    for key, table in logged.items():
        table.bind_to_run(run, key, 0)  # else W&B also makes it an artifact, and records that by its absolute path
    images = {
        f"report/{key}_plot": wandb.Image(Image.open(io.BytesIO(plot.images["png"])), caption=plot.caption)
        for key, plot in plots.items()
    }
    run.log(logged | images)
    run.summary.update({key: content[key] for key in SUMMARY_FIELDS})
