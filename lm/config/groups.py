"""Config groups and their options, in lm's conf folder and the user's own. Their files are laid out as Hydra's."""

import copy
import difflib
import functools
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lm.config import bundled
from lm.config.settings import DEFAULTS, KEYS, SECTIONS, TARGET_SECTIONS, dotted, is_key, unknown_key
from lm.console import Remarks, explain
from lm.errors import UserError, require
from lm.schema import OPTIMIZERS
from lm.storage.folder import GROUPS, require_few_repeats

SUFFIXES = ".yaml", ".yml"
MERGE_TAG = "tag:yaml.org,2002:merge"
LOCAL = Path("conf")
OUR_GROUPS = *GROUPS, *TARGET_SECTIONS


def read_yaml(path: Path) -> tuple[str, dict[Any, Any]]:
    """A file's text and its content, with `${...}` left for later."""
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
    """The content of that YAML, or None if it is no mapping."""
    root = yaml.compose(text, yaml.SafeLoader)
    require_few_repeats(root)
    is_mapping = root is None or root.tag.endswith((":map", ":null"))
    return OmegaConf.to_container(OmegaConf.create(_with_names_as_text(text, root))) if is_mapping else None


def _with_names_as_text(text: str, root: Any) -> str:
    """YAML takes arms called `off` and `no` for False, and so for one arm."""
    arms = root
    for key in "ablation", "arms":
        arms = root and next((value for name, value in arms.value if name.value == key), None)
        if not isinstance(arms, yaml.MappingNode):
            return text
    for name, _ in arms.value:
        if name.tag != MERGE_TAG:
            name.tag = "tag:yaml.org,2002:str"
            name.style = '"'
    return yaml.serialize(root)


def yaml_files(folder: Path) -> dict[str, Path]:
    """The folder's YAML files, by name."""
    return {file.stem: file for file in sorted(folder.glob("[!.]*")) if file.suffix.lower() in SUFFIXES}


def without_suffix(name: str) -> str:
    return name.removesuffix(".yaml").removesuffix(".yml")


@dataclass(frozen=True)
class OptionFile:
    """An option is made of one or more such files."""

    group: str
    name: str
    path: Path | None  # None for a plug-in's optimizer
    values: dict[str, Any]  # by dotted key


class Conf:
    """These are the conf folders, as one command sees them. Nothing outlives it, so the next one sees edits."""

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
            self._composed[option] = self._with_defaults(path, *posixpath.split(without_suffix(option)))
        return self._composed[option]

    def _with_defaults(self, path: Path, group: str, name: str, included_by: tuple[Path, ...] = ()) -> list[OptionFile]:
        """An option's file, and those that its defaults list names, in the order in which Hydra would merge them."""
        if path in included_by:
            raise UserError(
                f"{path} includes itself through its defaults. To build on an option, give your file another name."
            )
        text, content = read_yaml(path)
        if not content:
            self.remarks.warn(f"{path} sets nothing.")
        own = OptionFile(group, name, path, _values(text, content, group, name))
        if group == "optim" and name in OPTIMIZERS:
            own.values.setdefault("optim.name", name)
        for key in own.values:
            if not is_key(key):
                raise unknown_key(key, f" in {path}")

        entries = content.get("defaults") or []
        require(isinstance(entries, list), f"{path}: defaults", entries, "a list")
        files = []
        for keywords, named in _entries_of_defaults(entries):
            option = posixpath.normpath(posixpath.join(group, named)).lstrip("/")
            if named == "_self_":
                files.append(own)
            elif found := self.find(option):
                # An option is composed alone, so there is nothing to override, and the file builds on that option.
                at = files.index(own) if "override" in keywords and own in files else len(files)
                files[at:at] = self._with_defaults(
                    found, *posixpath.split(without_suffix(option)), (*included_by, path)
                )
            elif "optional" not in keywords:
                raise UserError(
                    f"The defaults of {path} cannot be followed (there is no {option}). Correct that entry."
                )
        return files if own in files else [*files, own]


def _entries_of_defaults(entries: list[Any]) -> Iterator[tuple[list[str], str]]:
    """Each option that a defaults list names, with its keywords: `optional arch: gpt2` is ["optional"], "arch/gpt2"."""
    for entry in entries:
        if not isinstance(entry, dict):
            yield [], str(entry)
            continue
        for phrase, names in entry.items():
            *keywords, group = str(phrase).split(" ")
            for name in names if isinstance(names, list) else [names]:
                if name is not None:
                    yield keywords, f"{group}/{name}"


def _package(text: str, content: dict[Any, Any], group: str, name: str) -> str:
    """Where a file's keys go: where its `# @package` line says, or else where they fit."""
    if declared := re.search(r"^[ \t]*#\s*@package\s+(\S+)", text, re.MULTILINE):
        return declared[1].replace("_group_", group.replace("/", ".")).removeprefix("_global_").lstrip(".")
    section = group.split("/")[0]
    keys = {str(key).split(".")[0] for key in content} - {"defaults"}
    if section not in SECTIONS or (keys and keys <= set(SECTIONS)):
        return ""
    return f"{section}.{name}" if section in TARGET_SECTIONS and "_target_" in content else section


def _values(text: str, content: dict[Any, Any], group: str, name: str) -> dict[str, Any]:
    """A file's values by dotted key, without sections that were left empty."""
    package = _package(text, content, group, name)
    values = dotted({k: v for k, v in content.items() if k != "defaults"}, f"{package}." if package else "")
    return {key: value for key, value in values.items() if value is not None or key not in SECTIONS or is_key(key)}


def _why_foreign(path: Path, group: str) -> str | None:
    """A file is another project's if it has a key that is not lm's, nor a slip for one."""
    for key in _values(*read_yaml(path), group, path.stem):
        key = key.replace("optim.options.", "optim.")
        if not is_key(key) and not difflib.get_close_matches(key, KEYS, cutoff=0.9):
            return f"lm has no key {key}"
    return None
