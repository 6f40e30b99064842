"""Reading settings from stored runs, in order to repeat or continue a run, or to replay or confirm a sweep."""

import os
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from lm.config.groups import read_yaml
from lm.config.settings import REMOVE, RUNS, Rank, Setting, Source, dotted, latest, literal, settings_from, typed
from lm.config.sweep import RunSpec
from lm.console import warn_once
from lm.errors import UserError
from lm.keys import AUTO, Kind, as_typed, flatten, within
from lm.schema import is_of
from lm.storage.folder import RunFolder, as_stored, was_written_by_lm
from lm.storage.listing import one_run
from lm.storage.records import ARM, ArmId, distinct, validated
from lm.storage.sweep_record import SweepRecord, read_sweep_record

# No one writes all of these by hand. Newer keys are not in this list, since an older run's config lacks them.
SIGNS_OF_A_COMPLETE_CONFIG = {
    *("optim.name", "optim.lr", "optim.adamw_lr_ratio", "optim.momentum", "optim.betas", "optim.weight_decay"),
    *("optim.clip", "optim.warmup", "optim.schedule", "optim.decay_fraction", "optim.final_lr_ratio"),
}
LIBRARY_CALLBACK = re.compile(r"(lm|lightning\.pytorch)\.callbacks\.[A-Z]\w+")


def stored_run(run: Any) -> list[Setting]:
    return stored_config(one_run(typed(str(run))) / "config.yaml")


def stored_config(config_file: Path, same_steps: bool = False) -> list[Setting]:
    """Read a run's config.yaml. With `same_steps`, a budget in minutes becomes the steps that the run took."""
    if config_file.is_dir():
        config_file /= "config.yaml"
    if not config_file.is_file():
        raise UserError(f"{config_file} does not exist. Give the folder of a run or a sweep, or a run's config.yaml.")
    run = run_of(config_file)
    content = run.config() if run else read_yaml(config_file)
    if not content:
        raise UserError(f"{config_file} holds no config. Give the config.yaml of a run.")
    values = dotted(literal(as_stored(content) if was_written_by_lm(content) else content))
    if any(key.startswith((RUNS, "ablation.arms", "hydra.sweeper.params", "defaults")) for key in values):
        override = shlex.quote(f"experiment={config_file}")
        raise UserError(f"{config_file} is an experiment, and not a run's config. Run it with: -m {override}")
    # These keys say how that run was started, and not what it is.
    values.pop("run.resume", None)
    if run:
        values.pop("run.dry", None)
        if same_steps and values["train.minutes"]:
            values |= {"train.minutes": None, "train.steps": run.manifest().steps}
    return settings_from(values, file_source(config_file, values, stored=True))


def run_of(file: Path) -> RunFolder | None:
    """Return the stored run whose config.yaml this is, if it is one."""
    run = RunFolder(file.parent)
    return run if file.name == "config.yaml" and run.exists() else None


def file_source(path: Path, values: dict[str, Any], stored: bool) -> Source:
    return Source(str(path), Rank.EXPERIMENT, path, stored, complete=values.keys() >= SIGNS_OF_A_COMPLETE_CONFIG)


@dataclass(frozen=True)
class StoredArm:
    """An entry of ablation.runs. It is an arm that has the settings of a stored run."""

    run: str  # This is the run's folder, relative to the file that names it.
    levels: ArmId
    seeds: list[int] = field(default_factory=list)
    plugins: list[str] | None = None  # None means that no file has asked for the run's plug-ins.

    def describe(self, spec: RunSpec) -> RunSpec:
        """Add what lm recorded about the run apart from its settings."""
        folder = Path(self.run)
        manifest = RunFolder(folder).manifest()
        record = read_sweep_record(folder.parent)
        return replace(
            spec,
            choices=manifest.choices | spec.choices,
            varied=self.levels.without(ARM) | spec.varied,
            original=manifest,
            search=record.search_of(folder.name) if record else None,
        )


def stored_sweep(folder: Path, record: SweepRecord) -> list[Setting]:
    """Return the settings of an experiment that replays the sweep."""
    if record.question.confirms:
        raise UserError(f"{folder} is a confirmation. To repeat it, run the original sweep's confirm.yaml again.")
    arms = []
    for levels in distinct(job.levels for job in record.jobs):
        jobs = [job for job in record.jobs if job.levels == levels and not (job.rung or job.edited)]
        if begun := [job.folder for job in jobs if job.folder and RunFolder(folder / job.folder).exists()]:
            arms.append({"run": begun[0], "levels": levels, "seeds": [job.seed for job in jobs]})
        else:
            warn_once(f"The replay leaves out {levels.label}, since {folder} has no run of it with the latest code.")
    if not arms:
        raise UserError(f"No run has begun in {folder}, so there is nothing to replay. Repeat the sweep's command.")
    question = record.question.given | {"tuned": record.tuned, "runs": arms}
    values = {"run.root": "runs", "run.name": f"{folder.resolve().name}_replay"}
    if question.pop("auto_seeds", False):
        values["seed"] = AUTO
    source = Source(str(folder), Rank.EXPERIMENT, folder / "sweep.json")
    return settings_from(literal(values | dotted(question, "ablation.")), source)


def stored_arms(experiment: list[Setting]) -> list[StoredArm]:
    if not ((listed := latest(experiment, RUNS)) and (file := listed.source.file)):
        return []
    entries = OmegaConf.to_container(OmegaConf.create(listed.value), resolve=True)
    arms = validated(list[StoredArm], entries, file, "To write it again, run `lm report` on its folder.")
    return [replace(arm, run=str(one_run(os.path.normpath(file.parent / arm.run)))) for arm in arms]


def settings_of_arms(
    arms: list[StoredArm], given: list[Setting], same_steps: bool, training: bool
) -> dict[str, list[Setting]]:
    """Return each arm's settings, by its run.

    The runs may be someone else's. If so, they send nothing over the network, and their code runs only on request.
    """
    jobs = RunFolder(Path(arms[0].run)).config()["run"]["jobs"]
    by_run = {}
    unasked = []
    for arm in arms:
        run = RunFolder(Path(arm.run))
        settings = stored_config(run.path, same_steps)
        source = settings[0].source
        values = {"run.root": os.path.normpath(run.path / "../.."), "run.jobs": jobs, "plugins": arm.plugins}
        # An old run does not record where it was made, so it counts as moved.
        home = run.path.resolve().parent
        made_in = run.manifest().folder
        has_moved = not made_in or Path(made_in).resolve().parent.parent != home.parent
        if arm.plugins is None or has_moved:
            values["loggers"] = REMOVE
            if run.config()["wandb"]["mode"] == "online":
                values["wandb.mode"] = "offline"
            # Plug-ins inside the sweep's folder came with it. Only those outside it are there by the user's choice.
            files = [Path(plugin).resolve() for plugin in arm.plugins or ()]
            if not files or not all(file.is_file() and not file.is_relative_to(home) for file in files):
                values["plugins"] = []
                unasked.append(run)
        settings += settings_from(literal(values), source)
        if arm.seeds:
            settings.append(Setting("seed", arm.seeds, replace(source, rank=Rank.AXIS)))
        by_run[arm.run] = settings
    pairs = [{(s.key, repr(s.value)) for s in settings} for settings in by_run.values()]
    differing = set.union(*pairs) - set.intersection(*pairs)
    for key in (s.key for s in given if s.key != "seed" and not is_of(s.key, Kind.INCIDENTAL)):
        if any(within(f"{own}.", key) for own, _ in differing):
            raise UserError(f"The stored arms differ in {key}, so it cannot be set for all of them. Leave it out.")
    if not training or latest(given, "plugins"):
        return by_run

    copies: dict[str, str] = {}
    targets = []
    for run in sorted(unasked, key=lambda run: run.manifest().created):  # The newest copy has the most ideas.
        config = run.config()
        copies |= {name: str(run.plugin_copy(number, name) or name) for number, name in enumerate(config["plugins"])}
        callbacks = flatten(config.get("callbacks", {}))
        named = [str(value) for key, value in callbacks.items() if "_target_" in f"{key}{value}"]
        targets += [target for target in named if not LIBRARY_CALLBACK.fullmatch(target)]
    if copies or targets:
        plugins = list(copies.values())
        override = shlex.quote(f"plugins={as_typed(plugins)}")
        raise UserError(
            f"These runs were trained with code that is not lm's: {', '.join(distinct(plugins + targets))}. "
            f"If you have read it and trust it, add this to the command:\n  {override}"
        )
    return by_run
