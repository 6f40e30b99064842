"""W&B mirrors what the run folder records. It never prompts, and its failures never stop training."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm.console import warn
from lm.privacy import shareable
from lm.runs import metrics

if TYPE_CHECKING:
    from lm.training.job import Job

FINISH_SECONDS = 120


@contextmanager
def _forgiven() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"W&B failed ({error}). The run folder has everything; wandb.mode=offline needs no login or network.")


def _start(mode: str, project: str, entity: str | None, folder: Path, **details: Any) -> Any:
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",  # the terminal shows samples of the user's text
        disable_git=True,
        save_code=False,
        x_save_requirements=False,
        x_disable_stats=mode == "offline",
        x_disable_meta=True,  # the command line, and the paths of the program
        init_timeout=30,
        finish_timeout=FINISH_SECONDS,
        finish_timeout_raises=True,
    )
    if mode == "online" and not wandb.login(prompt=False):
        raise RuntimeError("not logged in: run `wandb login`")
    return wandb.init(mode=mode, project=project, entity=entity, dir=folder, settings=settings, **details)  # type: ignore[arg-type]


@contextmanager
def _files_within(folder: Path) -> Iterator[None]:
    """W&B would stage tables in the home folder. `wandb sync` needs them, and nothing would ever delete them there."""
    unset = [name for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR") if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, str(folder.absolute() / "wandb")))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


@contextmanager
def _session(mode: str, project: str, entity: str | None, folder: Path, **details: Any) -> Iterator[Any]:
    run, exit_code = None, 1
    if mode != "disabled":
        with _forgiven():
            run = _start(mode, project, entity, folder, **details)
    try:
        yield run
        exit_code = 0
    finally:
        if run:
            with _forgiven():
                import wandb

                try:
                    run.finish(exit_code)
                finally:
                    wandb.teardown()  # or its helper process would outlive ours


@contextmanager
def wandb_run(*, mode: str, project: str, entity: str | None, folder: Path, **details: Any) -> Iterator[Any]:
    """Yield a run, or None where there is none. An exception in the block becomes a warning."""
    with _files_within(folder), _session(mode, project, entity, folder, **details) as run, _forgiven():
        yield run


class Mirror:
    def __init__(self, run: Any = None) -> None:
        self.run = run

    def log(self, row: Mapping[str, float], sample: str | None = None) -> None:
        run, self.run = self.run, None  # after one failure, stay quiet
        if run:
            with _forgiven():
                run.log({**row, **({"sample": sample} if sample else {})})
                self.run = run

    def summarise(self, result: Mapping[str, Any]) -> None:
        if self.run:
            with _forgiven():
                numbers = {name: value for name, value in result.items() if isinstance(value, int | float)}
                self.run.summary.update(numbers)


@contextmanager
def mirror_of(job: "Job") -> Iterator[Mirror]:
    config, origin = job.config, job.origin
    columns = {
        **asdict(config),
        "ideas": {name: {"on": True, **options} for name, options in config.ideas.items()},  # W&B drops an empty one
        "arm": origin.arm_label or origin.choices.get("model", "default"),
        "factors": {key.replace(".", "_"): level for key, level in origin.arm.items()},
    }
    details: dict[str, Any] = {
        "id": job.folder.manifest().wandb_id,
        "name": job.folder.path.name,
        "config": shareable(columns),
    }
    where = config.wandb.mode, config.wandb.project, config.wandb.entity, job.folder.path
    details["resume"] = "allow"  # offline too, or syncing a later sitting would replace the earlier ones
    with _files_within(job.folder.path), _session(*where, group=config.run.name, job_type="train", **details) as run:
        if run:
            with _forgiven():  # W&B's own step counts rows
                run.define_metric("*", step_metric=metrics.STEP)
        yield Mirror(run)
