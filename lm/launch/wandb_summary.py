"""A sweep's answer as a W&B run of its own, with its tables and plots."""

import io

from lm.reporting import Report
from lm.reporting.answers import for_sharing
from lm.reporting.forecast import Forecast
from lm.schema import WandbConfig
from lm.training.wandb_mirror import forgiven, wandb_run

SUMMARY_FIELDS = "answer", "score", "effects", "effects_by", "warnings"


def log_summary(answer: Report | Forecast, config: WandbConfig) -> None:
    name = f"{config.name or answer.name} report"
    with wandb_run(config, answer.folder, name=name, group=answer.name, job_type="report") as run, forgiven():
        if run is None:
            return
        import wandb
        from PIL import Image

        document = for_sharing(answer, "png")
        logged: dict[str, wandb.Table | wandb.Image] = {}
        for key, table in document.tables.items():
            entry = wandb.Table(columns=list(table.columns), data=[*table.rows])
            entry.bind_to_run(run, f"report/{key}", 0)  # Otherwise W&B would record the table's absolute path.
            logged[f"report/{key}"] = entry
        for key, plot in document.plots.items():
            logged[f"report/{key}_plot"] = wandb.Image(Image.open(io.BytesIO(plot.images["png"])), caption=plot.caption)
        run.log(logged)
        run.summary.update({key: document.content[key] for key in SUMMARY_FIELDS})
