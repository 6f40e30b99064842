"""Experiment files: ours, those in ./experiments/, or any YAML file by its path."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lm.config import bundled
from lm.config.escaping import literal
from lm.config.overrides import TEXT_KEYS, Overrides, parse_override
from lm.config.schema import BUDGET_KEYS
from lm.errors import UserError
from lm.files import user_path
from lm.runs.folder import flatten, read_config


@dataclass
class Experiment:
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key or group
    axes: Overrides = field(default_factory=dict)
    arms: dict[str, Overrides] = field(default_factory=dict)
    tuned: list[str] = field(default_factory=list)
    hydra: list[str] = field(default_factory=list)  # overrides for the launcher

    def under(self, upper: "Experiment") -> "Experiment":
        """Both together. What `upper` sets, as a value or as an axis, replaces what this one has."""
        replaced = {*upper.settings, *upper.axes}
        replaced.update(BUDGET_KEYS if replaced.intersection(BUDGET_KEYS) else ())
        settings, axes = ({k: v for k, v in ours.items() if k not in replaced} for ours in (self.settings, self.axes))
        together = settings | upper.settings, axes | upper.axes, self.arms | upper.arms
        return Experiment(*together, upper.tuned or self.tuned, self.hydra + upper.hydra)


def experiment_files() -> dict[str, Path]:
    """The user's own hide ours of the same name."""
    folders = bundled("experiments"), Path("experiments")
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.y*ml"))}


def _find(name: str) -> Path:
    known, path = experiment_files(), user_path(name)
    if name in known or (path.name == name and path.stem in known and not path.is_file()):
        return known[name if name in known else path.stem]
    if not path.is_file():
        raise UserError(f"experiment={name} is not a file, nor one of {', '.join(sorted(known))}. Choose one of those.")
    return path


def load_experiment(name: str, included_by: tuple[Path, ...] = ()) -> Experiment:
    path = _find(name)
    if path in included_by:
        raise UserError(f"{path} includes itself through its defaults. Remove that entry.")
    try:
        return _read(path, included_by)
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{path} is not valid YAML, saved as UTF-8. Correct it: {error}") from error
    except (AttributeError, TypeError, UnicodeError) as error:
        raise UserError(f"{path} is not laid out as an experiment. Compare it with {_find('ple')}.") from error


def _read(path: Path, included_by: tuple[Path, ...]) -> Experiment:
    text = path.read_text(encoding="utf-8-sig")
    body: Any = OmegaConf.to_container(OmegaConf.create(text))
    experiment, inherited = Experiment(), Experiment()
    for entry in body.pop("defaults", None) or []:
        if isinstance(entry, str):
            if entry != "_self_":
                beside = path.parent / f"{entry.removesuffix('.yaml')}.yaml"
                parent = str(beside) if beside.is_file() and beside != path else entry
                inherited = inherited.under(load_experiment(parent, (*included_by, path)))
            continue
        for group, option in entry.items():
            body[group.removeprefix("override ").lstrip("/") + "="] = option  # kept apart from the group's section
    hydra, ablation = body.pop("hydra", None) or {}, body.pop("ablation", None) or {}
    experiment.axes = _overrides((hydra.pop("sweeper", None) or {}).get("params") or {})
    if arms := ablation.pop("arms", None):
        # Read as plain text, since YAML takes an arm called `off` for False.
        names = yaml.load(text, yaml.BaseLoader)["ablation"]["arms"]
        experiment.arms = read_arms(dict(zip(names, arms.values(), strict=False)))
    tuned = ablation.pop("tuned", None) or []
    experiment.tuned = [tuned] if isinstance(tuned, str) else tuned
    for key, value in flatten({**body, "hydra": hydra, "ablation": ablation}).items():
        if key.startswith(("hydra.", "hydra/")):
            experiment.hydra.append(f"{key.removesuffix('=')}={value if key.endswith('=') else json.dumps(value)}")
        else:
            experiment.settings[key.removesuffix("=")] = value
    experiment.settings.setdefault("run.name", literal(path.stem))
    return inherited.under(experiment)


def read_arms(arms: dict[str, Any]) -> dict[str, Overrides]:
    return {str(name): _overrides(settings or {}) for name, settings in arms.items()}


def _overrides(given: dict[str, Any] | list[str] | str) -> Overrides:
    """From a mapping or from `key=value` strings. Text with commas is a sweep, as on the command line."""
    if not isinstance(given, dict):
        return dict(map(parse_override, given.split() if isinstance(given, str) else given))
    return dict(
        parse_override(f"{key}={value}") if _may_be_sweep(key, value) else (key.lstrip("+"), [value])
        for key, value in flatten(given).items()
    )


def _may_be_sweep(key: str, value: object) -> bool:
    return isinstance(value, str) and (key not in TEXT_KEYS or "," in value)


def stored_run(config_file: Path) -> Experiment:
    """A run's own config.yaml, to repeat or resume it."""
    if not config_file.is_file():
        raise UserError(f"{config_file} does not exist. Check the path: a run's folder has a config.yaml.")
    return Experiment({key: literal(value) for key, value in flatten(read_config(config_file)).items()})
