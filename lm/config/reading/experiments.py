"""Experiment files (ours, the user's, or any YAML file by its path), and the configs that runs store."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm.config import bundled
from lm.config.keys import dotted, literal
from lm.config.precedence import Rank, Setting, Source, settings_from
from lm.config.reading.groups import Conf, read_yaml, without_suffix, yaml_files
from lm.config.reading.words import as_hydra_value, from_file, is_hydra_word
from lm.errors import UserError
from lm.files import user_path
from lm.keys import flatten
from lm.storage.folder import RunFolder, read_config
from lm.storage.stored_config import as_stored, was_written_by_lm

Arms = dict[str, list[Setting]]
# No one writes all of these by hand. They are named, since an older run lacks the keys that came after it.
SIGNS_OF_A_COMPLETE_CONFIG = {
    *("optim.name", "optim.lr", "optim.adamw_lr_ratio", "optim.momentum", "optim.betas", "optim.weight_decay"),
    *("optim.clip", "optim.warmup", "optim.schedule", "optim.decay_fraction", "optim.final_lr_ratio"),
}


@dataclass
class Experiment:
    settings: list[Setting] = field(default_factory=list)  # its plain values and its axes, the weakest first
    arms: Arms = field(default_factory=dict)
    tuned: list[str] = field(default_factory=list)
    hydra: list[str] = field(default_factory=list)  # as words

    def then(self, later: "Experiment") -> "Experiment":
        settings = self.settings + later.settings
        return Experiment(settings, self.arms | later.arms, later.tuned or self.tuned, self.hydra + later.hydra)


def experiment_folders(conf: Conf) -> list[Path]:
    """The first one hides the others."""
    given = [folder / "experiment" for folder in conf.own_folders if folder != Path("conf")]
    return [*given, Path("experiments"), Path("conf/experiment"), bundled("experiments")]


def experiment_files(conf: Conf | None = None) -> dict[str, Path]:
    folders = reversed(experiment_folders(conf or Conf()))
    return {name: file for folder in folders for name, file in yaml_files(folder).items()}


def _find(name: str, conf: Conf) -> Path:
    path = user_path(name)
    found = [
        file
        for folder in experiment_folders(conf)
        if (file := yaml_files(folder / path.parent).get(without_suffix(path.name)))
    ]
    is_bare_name = name == without_suffix(path.name)
    if path.is_file() and not (found and is_bare_name):
        return path
    if not found:
        known = ", ".join(sorted(experiment_files(conf)))
        raise UserError(f"experiment={name} is not a file, nor one of {known}. Choose one of those.")
    if hidden := [file for file in found[1:] if file.read_bytes() != found[0].read_bytes()]:
        conf.remarks.note(f"{found[0]} hides {hidden[0]}.")
    return found[0]


def load_experiment(name: str, conf: Conf, included_by: tuple[Path, ...] = ()) -> Experiment:
    path = _find(name, conf)
    if path.resolve() in included_by:
        raise UserError(f"{path} includes itself through its defaults. Remove that entry.")
    try:
        experiment, parents = _read(path, conf)
    except (AttributeError, KeyError, TypeError) as error:
        example = bundled("experiments") / "ple.yaml"
        raise UserError(f"{path} is not laid out as an experiment. Compare it with {example}.") from error
    for parent in reversed(parents):
        experiment = load_experiment(parent, conf, (*included_by, path.resolve())).then(experiment)
    return experiment


def _read(path: Path, conf: Conf) -> tuple[Experiment, list[str]]:
    """The file's own part, and the experiments that it builds on."""
    body = literal(RunFolder(path.parent).config()) if _is_in_a_run(path) else read_yaml(path)[1]
    if not body:
        conf.remarks.warn(f"{path} sets nothing.")
    parents, choices = _defaults(body.pop("defaults", None) or [], path, conf)
    hydra = body.pop("hydra", None) or {}
    ablation = body.pop("ablation", None) or {}
    axes = (hydra.get("sweeper") or {}).pop("params", None) or {}
    arms = ablation.pop("arms", None) or {}
    tuned = ablation.pop("tuned", None) or []

    values = dotted({**body, "ablation": ablation})
    words = [f"{group}={name}" for group, name in choices.items() if is_hydra_word(group)]
    in_hydra = flatten(hydra, "hydra.") | {key: value for key, value in values.items() if is_hydra_word(key)}
    words += [f"{key}={as_hydra_value(value)}" for key, value in in_hydra.items() if key != "hydra.sweeper"]
    for group, name in choices.items():
        if (other := values.get(group)) not in (None, name):
            if not isinstance(other, list) and other not in conf.options(group):
                raise UserError(
                    f"`{group}: {other}` in {path} is no setting. Write `key: value` lines, with plain spaces."
                )
            conf.remarks.warn(f"{path} chooses {group}={name} in its defaults, so `{group}: {other}` is not used.")
    values = {key: value for key, value in (choices | values | choices).items() if not is_hydra_word(key)}
    values.setdefault("run.name", literal(path.stem))
    settings = settings_from(values, _source(path, values, stored=_is_in_a_run(path)))
    settings += from_file(axes, Source(f"the axes of {path}", Rank.AXIS, path), conf)
    tuned = [tuned] if isinstance(tuned, str) else [*map(str, tuned)]
    return Experiment(settings, read_arms(arms, conf, path), tuned, words), parents


def _defaults(entries: list[Any], path: Path, conf: Conf) -> tuple[list[str], dict[str, Any]]:
    """The experiments that a defaults list names, and its choices of groups, which count as `group=option` does."""
    parents = []
    choices = {}
    for entry in [entries] if isinstance(entries, str) else entries:
        if isinstance(entry, str):
            group, _, name = entry.removeprefix("/").rpartition("/")
            beside = path.parent / f"{entry.removesuffix('.yaml')}.yaml"
            if beside.is_file() and beside != path:
                parents.append(str(beside))
            elif group != "experiment" and not conf.is_group(group):
                parents += [entry] if entry != "_self_" else []
            else:
                entry = {group: without_suffix(name)}
        if isinstance(entry, str):
            continue
        for phrase, name in entry.items():
            *keywords, group = phrase.split()
            group = group.lstrip("/")
            if group == "experiment":
                parents.append(name)
            elif "optional" not in keywords or name in conf.options(group):
                choices[group] = name
    return parents, choices


def read_arms(arms: dict[Any, Any], conf: Conf, file: Path | None = None) -> Arms:
    sources = {name: Source(f"the arm {name}" + (f" of {file}" if file else ""), Rank.ARM, file) for name in arms}
    return {str(name): from_file(settings or {}, sources[name], conf) for name, settings in arms.items()}


def stored_run(config_file: Path, same_steps: bool = False) -> Experiment:
    """A run's own config.yaml, to repeat, resume or extend it. `same_steps` turns minutes into what they came to."""
    if config_file.is_dir():
        config_file /= "config.yaml"
    if not config_file.is_file():
        raise UserError(f"{config_file} does not exist. Check the path: a run's folder has a config.yaml.")
    content = RunFolder(config_file.parent).config() if _is_in_a_run(config_file) else read_config(config_file)
    values = dotted(literal(as_stored(content) if was_written_by_lm(content) else content))
    # These say how that run was started, and not what it is.
    values.pop("run.resume", None)
    if _is_in_a_run(config_file):
        values.pop("run.dry", None)
        if same_steps and values["train.minutes"]:
            values |= {"train.minutes": None, "train.steps": RunFolder(config_file.parent).manifest().steps}
    return Experiment(settings_from(values, _source(config_file, values, stored=True)))


def _is_in_a_run(path: Path) -> bool:
    return path.name == "config.yaml" and RunFolder(path.parent).exists()


def _source(path: Path, values: dict[str, Any], stored: bool) -> Source:
    return Source(str(path), Rank.EXPERIMENT, path, stored, complete=values.keys() >= SIGNS_OF_A_COMPLETE_CONFIG)
