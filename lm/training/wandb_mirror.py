"""W&B mirrors what the run folder records. It never prompts, and its failures never stop training."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm.console import warn_once
from lm.privacy import shareable
from lm.schema import WandbConfig
from lm.storage import metrics
from lm.training.job import Job

FINISH_SECONDS = 120


@contextmanager
def forgiven() -> Iterator[None]:
    """Turn an exception in the block into a warning."""
    try:
        yield
    except Exception as error:
        warn_once(
            f"W&B failed ({error}). Nothing is lost, since the run's folder has every number. To log without a login "
            "or a network, set wandb.mode=offline."
        )


@contextmanager
def wandb_run(config: WandbConfig, folder: Path, /, **details: Any) -> Iterator[Any]:
    """Yield a W&B run, or None if W&B is disabled or cannot start."""
    if config.mode == "disabled":
        yield None
        return
    # W&B would stage tables in the home folder. `wandb sync` needs them, and nothing would ever delete them there.
    unset = {"WANDB_DATA_DIR", "WANDB_CACHE_DIR"} - os.environ.keys()
    os.environ.update(dict.fromkeys(unset, str(folder.absolute() / "wandb")), WANDB_ERROR_REPORTING="false")
    run = None
    exit_code = 1
    try:
        with forgiven():
            import wandb

            if config.mode == "online" and not wandb.login(prompt=False):
                raise RuntimeError("not logged in: run `wandb login`")
            settings = wandb.Settings(
                silent=True,
                console="off",  # The terminal shows samples of the user's text.
                disable_git=True,
                save_code=False,
                x_save_requirements=False,
                x_disable_stats=config.mode == "offline",
                x_disable_meta=True,  # That would send the command line and the paths of the program.
                init_timeout=30,
                finish_timeout=FINISH_SECONDS,
                finish_timeout_raises=True,
            )
            chosen = {key: getattr(config, key) for key in ("mode", "project", "entity", "notes", "tags")}
            run = wandb.init(dir=folder, settings=settings, **chosen, **details)
        yield run
        exit_code = 0
    finally:
        if run:
            with forgiven():
                run.finish(exit_code)
            with forgiven():
                wandb.teardown()  # Otherwise its helper process would outlive ours.
        for name in unset:
            del os.environ[name]


@contextmanager
def wandb_run_of(job: Job) -> Iterator[Any]:
    config = job.config
    origin = job.origin
    columns = {
        **asdict(config),
        "ideas": {name: {"on": True, **options} for name, options in config.ideas.items()},  # W&B drops an empty one
        "arm": origin.arm_label or origin.choices.get("model", "default"),
        "factors": {key.replace(".", "_"): level for key, level in origin.arm.items()},
    }
    with wandb_run(
        config.wandb,
        job.folder.path,
        id=job.folder.manifest().wandb_id,
        name=config.wandb.name or job.folder.path.name,
        group=config.run.name,
        job_type="train",
        config=shareable(columns),
        resume="allow",  # Offline too, or syncing a resumed run would replace its earlier part.
    ) as run:
        if run:
            with forgiven():  # W&B's own step counts the rows, and not the optimizer's steps.
                run.define_metric("*", step_metric=metrics.STEP)
        yield run
