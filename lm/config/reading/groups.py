"""Groups and their options: ours, and those in the user's own conf folders. Hydra follows their defaults lists."""

import copy
import difflib
import functools
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import create_defaults_list
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lm.config import bundled
from lm.config.keys import DEFAULTS, KEYS, SECTIONS, TARGET_SECTIONS, dotted, is_key, unknown_key
from lm.console import Remarks, explain
from lm.errors import UserError
from lm.schema import OPTIMIZERS
from lm.storage.bounded_yaml import require_few_repeats
from lm.storage.folder import GROUPS

SUFFIXES = ".yaml", ".yml"
MERGE_TAG = "tag:yaml.org,2002:merge"
LOCAL = Path("conf")
OUR_GROUPS = *GROUPS, *TARGET_SECTIONS


def read_yaml(path: Path) -> tuple[str, dict[Any, Any]]:
    """Its text and its content, with `${...}` left for later."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        content = copy.deepcopy(_parsed(text))
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError) as error:
        raise UserError(f"{path} is not valid YAML, saved as UTF-8. Correct it: {error}") from error
    except OSError as error:
        raise UserError(explain(error)) from error
    if content is None:
        raise UserError(f"{path} holds no settings. Write lines of `key: value`.")
    return text, content


@functools.lru_cache(256)
def _parsed(text: str) -> Any:
    """None if it is no mapping."""
    root = yaml.compose(text, yaml.SafeLoader)
    require_few_repeats(root)
    is_mapping = root is None or root.tag.endswith((":map", ":null"))
    return OmegaConf.to_container(OmegaConf.create(_with_names_as_text(text, root))) if is_mapping else None


def _with_names_as_text(text: str, root: yaml.Node | None) -> str:
    """YAML takes arms called `off` and `no` for False, and so for one arm."""
    names = [name for name, _ in _entries(_below(_below(root, "ablation"), "arms")) if name.tag != MERGE_TAG]
    for name in names:
        name.tag = "tag:yaml.org,2002:str"
        name.style = '"'
    return yaml.serialize(root) if root and names else text


def _below(node: yaml.Node | None, key: str) -> yaml.Node | None:
    return next((value for name, value in _entries(node) if name.value == key), None)


def _entries(node: yaml.Node | None) -> list[tuple[Any, yaml.Node]]:
    return node.value if isinstance(node, yaml.MappingNode) else []


def yaml_files(folder: Path) -> dict[str, Path]:
    """By name."""
    return {file.stem: file for file in sorted(folder.glob("[!.]*")) if file.suffix.lower() in SUFFIXES}


def without_suffix(name: str) -> str:
    return name.removesuffix(".yaml").removesuffix(".yml")


@dataclass(frozen=True)
class OptionFile:
    group: str
    name: str
    path: Path | None  # None for a plug-in's optimizer
    values: dict[str, Any]  # by dotted key


class Conf:
    """The conf folders, as one command sees them. Nothing outlives it, so the next one sees edits."""

    def __init__(self, config_dirs: Sequence[Path] = (), remarks: Remarks | None = None) -> None:
        for folder in config_dirs:
            if not folder.is_dir():
                raise UserError(f"--config-dir {folder} is not a folder. Give the one that holds model/ and the like.")
        self.remarks = remarks or Remarks()
        self.ours = bundled("conf")
        self.own_folders = [f for f in (*config_dirs, LOCAL) if f.is_dir() and not f.samefile(self.ours)]
        defaults = [entry for entry in read_yaml(self.ours / "config.yaml")[1]["defaults"] if isinstance(entry, dict)]
        self.default_choices = {group: name for entry in defaults for group, name in entry.items() if name}
        self._composed: dict[str, list[OptionFile]] = {}

    @property
    def folders(self) -> list[Path]:
        return [*self.own_folders, self.ours]

    def groups(self) -> list[str]:
        own = [child.name for folder in self.own_folders for child in sorted(folder.iterdir())]
        return [group for group in dict.fromkeys([*OUR_GROUPS, *own]) if self.is_group(group)]

    def is_group(self, key: str) -> bool:
        if key in OUR_GROUPS:
            return True
        reserved = key in DEFAULTS or "." in key or key.split("/")[0] in ("", "experiment", "hydra")
        return not reserved and bool(self.options(key))

    def options(self, group: str) -> list[str]:
        return sorted({name for folder in self.folders for name in yaml_files(folder / group)})

    def find(self, option: str) -> Path | None:
        """The file of an option such as "model/tiny"."""
        group, name = posixpath.split(without_suffix(option))
        found = [file for folder in self.folders if (file := yaml_files(folder / group).get(name))]
        if len(found) < 2 or found[0].read_bytes() == found[-1].read_bytes():
            return found[-1] if found else None
        hidden = "lm's own" if found[1].is_relative_to(self.ours) else str(found[1])
        if found[0].is_relative_to(LOCAL) and (reason := _why_foreign(found[0], group)):
            self.remarks.warn(f"{found[0]} seems to be another project's ({reason}), so {group}={name} is {hidden}.")
            return found[1]
        self.remarks.note(f"{found[0]} hides {hidden} {group}={name}.")
        return found[0]

    def compose(self, group: str, name: object) -> list[OptionFile]:
        """The files that make up an option, the weakest first."""
        option = f"{group}/{name}"
        if option not in self._composed:
            if not isinstance(name, str) or not (path := self.find(option)):
                choices = ", ".join(self.options(group))
                raise UserError(f"{group}={name} is not valid: it must be one of {choices}.")
            self._composed[option] = [self._load(*entry) for entry in self._defaults_list(option, path)]
        return self._composed[option]

    def _defaults_list(self, option: str, path: Path) -> list[tuple[str, str]]:
        # A repository of our own leaves alone any Hydra that the calling program has initialised.
        repository = ConfigRepository(ConfigSearchPathImpl())
        repository.sources = [_HydraSource(self)]
        try:
            entries = create_defaults_list(repository, option, [], prepend_hydra=False, skip_missing=False).defaults
        except RecursionError:
            raise UserError(
                f"{path} includes itself through its defaults. To build on an option, give your file another name."
            ) from None
        except UserError:
            raise
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            problem = str(error).splitlines()[0]
            raise UserError(f"The defaults of {path} cannot be followed ({problem}). Correct that entry.") from error
        return [(str(entry.config_path), entry.package or "") for entry in entries]

    def _load(self, option: str, package: str) -> OptionFile:
        group, name = posixpath.split(without_suffix(option))
        path = self.find(option)
        assert path
        content = read_yaml(path)[1]
        if not content:
            self.remarks.warn(f"{path} sets nothing.")
        values = _values(content, package)
        if group == "optim" and name in OPTIMIZERS:
            values.setdefault("optim.name", name)
        for key in values:
            if not is_key(key):
                raise unknown_key(key, f" in {path}")
        return OptionFile(group, name, path, values)


class _HydraSource(FileConfigSource):
    """Shows Hydra the files that `Conf` finds."""

    def __init__(self, conf: Conf) -> None:
        super().__init__("lm", str(conf.ours))
        self.conf = conf

    def is_config(self, config_path: str) -> bool:
        return bool(self.conf.find(config_path))

    def is_group(self, config_path: str) -> bool:
        return bool(self.conf.options(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.conf.find(config_path)
        assert path
        text, content = read_yaml(path)
        package = _package(text, content, posixpath.dirname(config_path), path.stem)
        defaults = content.get("defaults") or []
        if isinstance(defaults, list):
            defaults = _as_includes(defaults)
        config = OmegaConf.create({"defaults": defaults})
        return ConfigResult(self.provider, self.path, config, {"package": package or "_global_"})


def _as_includes(defaults: list[Any]) -> list[Any]:
    """An option is composed alone, so there is nothing to override: it includes that group's option instead."""
    overrides = [
        entry for entry in defaults if isinstance(entry, dict) and str(*list(entry)[:1]).startswith("override ")
    ]
    rest = [entry for entry in defaults if entry not in overrides]
    rest += [] if "_self_" in rest else ["_self_"]
    included = [{group.removeprefix("override "): name for group, name in entry.items()} for entry in overrides]
    return [*rest[: rest.index("_self_")], *included, *rest[rest.index("_self_") :]]


def _package(text: str, content: dict[Any, Any], group: str, name: str) -> str:
    """Where a file's keys go: where its `# @package` line says, or else where they fit."""
    if declared := re.search(r"^[ \t]*#\s*@package\s+(\S+)", text, re.MULTILINE):
        return declared[1].replace("_group_", group.replace("/", ".")).removeprefix("_global_").lstrip(".")
    section = group.split("/")[0]
    keys = {str(key).split(".")[0] for key in content} - {"defaults"}
    if section not in SECTIONS or (keys and keys <= set(SECTIONS)):
        return ""
    return f"{section}.{name}" if section in TARGET_SECTIONS and "_target_" in content else section


def _values(content: dict[Any, Any], package: str) -> dict[str, Any]:
    """By dotted key, without sections that were left empty."""
    values = dotted({k: v for k, v in content.items() if k != "defaults"}, f"{package}." if package else "")
    return {key: value for key, value in values.items() if value is not None or key not in SECTIONS or is_key(key)}


def _why_foreign(path: Path, group: str) -> str | None:
    """A key that is not lm's, nor a slip for one."""
    text, content = read_yaml(path)
    for key in _values(content, _package(text, content, group, path.stem)):
        key = key.replace("optim.options.", "optim.")
        if not is_key(key) and not difflib.get_close_matches(key, KEYS, cutoff=0.9):
            return f"lm has no key {key}"
    return None
