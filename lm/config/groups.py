"""Config groups and their options, in lm's conf folder and the user's own. Their files are laid out as Hydra's."""

import difflib
import functools
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from lm.config import bundled
from lm.config.settings import DEFAULTS, KEYS, SECTIONS, TARGET_SECTIONS, dotted, is_key, unknown_key
from lm.console import note_once, warn_once
from lm.errors import UserError, require
from lm.schema import OPTIMIZERS
from lm.storage.folder import GROUPS, require_few_repeats

SUFFIXES = ".yaml", ".yml"
LOCAL = Path("conf")
OUR_GROUPS = *GROUPS, *TARGET_SECTIONS


def read_yaml(path: Path) -> dict[Any, Any]:
    """A file's content, as OmegaConf reads it, with `${...}` left for later."""
    try:
        loader = get_yaml_loader()(path.read_text(encoding="utf-8-sig"))
        root = loader.get_single_node()
        require_few_repeats(root)
        _keep_names_of_arms(root)
        content = root and loader.construct_document(root)
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{path} is not valid YAML, saved as UTF-8. Correct it: {error}") from error
    if not isinstance(content, dict | None):
        raise UserError(f"{path} holds no settings. Write lines of `key: value`.")
    return content or {}


def _keep_names_of_arms(node: Any) -> None:
    """Mark them as text. YAML takes arms called `off` and `no` for False, and so for one arm."""
    for key in "ablation", "arms":
        node = next((value for name, value in _entries(node) if name.value == key), None)
    for name, _ in _entries(node):
        if name.value != "<<":
            name.tag = "tag:yaml.org,2002:str"


def _entries(node: Any) -> list[Any]:
    return node.value if isinstance(node, yaml.MappingNode) else []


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

    def __init__(self, config_dirs: Sequence[Path] = ()) -> None:
        for folder in config_dirs:
            if not folder.is_dir():
                raise UserError(f"--config-dir {folder} is not a folder. Give the one that holds model/ and the like.")
        self.ours = bundled("conf")
        self.own_folders = [f for f in (*config_dirs, LOCAL) if f.is_dir() and not f.samefile(self.ours)]
        self.folders = [*self.own_folders, self.ours]
        defaults = [entry for entry in read_yaml(self.ours / "config.yaml")["defaults"] if isinstance(entry, dict)]
        self.default_choices = {group: name for entry in defaults for group, name in entry.items() if name}
        self._files = functools.cache(self._with_defaults)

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
            warn_once(f"{found[0]} seems to be another project's ({reason}), so {group}={name} is {hidden}.")
            return found[1]
        note_once(f"{found[0]} hides {hidden} {group}={name}.")
        return found[0]

    def compose(self, group: str, name: object) -> list[OptionFile]:
        """The files that make up an option, the weakest first."""
        if not isinstance(name, str) or not (files := self._files(f"{group}/{name}")):
            raise UserError(f"{group}={name} is not valid: it must be one of {', '.join(self.options(group))}.")
        return files

    def _with_defaults(self, option: str, included_by: tuple[Path, ...] = ()) -> list[OptionFile]:
        """An option's file, and those that its defaults list names, in the order in which Hydra would merge them."""
        if not (path := self.find(option)):
            return []
        if path in included_by:
            raise UserError(
                f"{path} includes itself through its defaults. To build on an option, give your file another name."
            )
        group, name = posixpath.split(without_suffix(option))
        if not (content := read_yaml(path)):
            warn_once(f"{path} sets nothing.")
        own = OptionFile(group, name, path, _values(path, content, group))
        if group == "optim" and name in OPTIMIZERS:
            own.values.setdefault("optim.name", name)
        for key in own.values:
            if not is_key(key):
                raise unknown_key(key, f" in {path}")

        entries = content.get("defaults") or []
        require(isinstance(entries, list), f"{path}: defaults", entries, "a list")
        files: list[OptionFile] = []
        for keywords, named in _entries_of_defaults(entries):
            option = posixpath.normpath(posixpath.join(group, named)).lstrip("/")
            included = [own] if named == "_self_" else self._files(option, (*included_by, path))
            if not included and "optional" not in keywords:
                raise UserError(f"The defaults of {path} name {option}, which does not exist. Correct that entry.")
            # An option is composed alone, so there is nothing to override, and the file builds on that option.
            at = files.index(own) if "override" in keywords and own in files else len(files)
            files[at:at] = included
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


def _values(path: Path, content: dict[Any, Any], group: str) -> dict[str, Any]:
    """A file's values by dotted key. They go where its `# @package` line says, or else where they fit."""
    body = {key: value for key, value in content.items() if key != "defaults"}
    package = group.split("/")[0]
    if declared := re.search(r"^[ \t]*#\s*@package\s+(\S+)", path.read_text("utf-8-sig"), re.MULTILINE):
        package = declared[1].replace("_group_", group.replace("/", ".")).removeprefix("_global_")
    elif package not in SECTIONS or all(str(key).split(".")[0] in SECTIONS for key in body):
        package = ""
    elif package in TARGET_SECTIONS and "_target_" in body:
        package += f".{path.stem}"
    values = dotted(body, f"{package}.".lstrip("."))
    # A section that was left empty sets nothing.
    return {key: value for key, value in values.items() if value is not None or key not in SECTIONS or is_key(key)}


def _why_foreign(path: Path, group: str) -> str | None:
    """A file is another project's if it has a key that is not lm's, nor a slip for one."""
    for key in _values(path, read_yaml(path), group):
        key = key.replace("optim.options.", "optim.")
        if not is_key(key) and not difflib.get_close_matches(key, KEYS, cutoff=0.9):
            return f"lm has no key {key}"
    return None
