"""Config groups and their options, in lm's conf folder and the user's own. The files have Hydra's layout."""

import difflib
import functools
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from lm.config import bundled
from lm.config.settings import DEFAULTS, KEYS, SECTIONS, TARGET_SECTIONS, dotted, is_key, unknown_key
from lm.console import note_once, warn_once
from lm.errors import UserError, require
from lm.keys import as_list
from lm.plugins.decorators import BUILT_IN_OPTIMIZERS
from lm.storage.folder import GROUPS, require_few_repeats

SUFFIXES = ".yaml", ".yml"
LOCAL = Path("conf")
OUR_GROUPS = *GROUPS, *TARGET_SECTIONS
DEFAULT_OPTIONS = {"model": "micro", "data": "sotu", "optim": "muon", "hardware": "auto"}


def read_yaml(path: Path) -> dict[Any, Any]:
    """Read a file as OmegaConf would, but leave `${...}` unresolved."""
    try:
        loader = get_yaml_loader()(path.read_text(encoding="utf-8-sig"))
        root = loader.get_single_node()
        require_few_repeats(root)
        # The names of arms are marked as text. YAML would read both `off` and `no` as False, and so as one arm.
        for name, _ in _entries(root, "ablation", "arms"):
            if name.value != "<<":
                name.tag = "tag:yaml.org,2002:str"
        content = root and loader.construct_document(root)
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{path} is not valid YAML in UTF-8. Correct it: {error}") from error
    if not isinstance(content, dict | None):
        raise UserError(f"{path} holds no settings. Write lines of `key: value`.")
    return content or {}


def _entries(node: Any, *keys: str) -> list[Any]:
    """Return the entries of the YAML mapping that is nested under those keys."""
    entries = node.value if isinstance(node, yaml.MappingNode) else []
    if not keys:
        return entries
    return [entry for name, value in entries if name.value == keys[0] for entry in _entries(value, *keys[1:])]


def yaml_files(folder: Path) -> dict[str, Path]:
    """The folder's YAML files, by name."""
    return {file.stem: file for file in sorted(folder.glob("[!.]*")) if file.suffix.lower() in SUFFIXES}


def without_suffix(name: str) -> str:
    return name.removesuffix(".yaml").removesuffix(".yml")


@dataclass(frozen=True)
class OptionFile:
    """One of the files that make up a group's option."""

    group: str
    name: str
    path: Path | None  # A plug-in's optimizer has no file.
    values: dict[str, Any]  # by dotted key


class Conf:
    """The conf folders of one command. Files are cached only here, so the next command sees any edits."""

    def __init__(self, config_dirs: Sequence[Path] = ()) -> None:
        for folder in config_dirs:
            if not folder.is_dir():
                raise UserError(f"--config-dir {folder} is not a folder. Give the one that holds model/ and the like.")
        self.ours = bundled("conf")
        self.own_folders = [f for f in (*config_dirs, LOCAL) if f.is_dir() and not f.samefile(self.ours)]
        self.folders = [*self.own_folders, self.ours]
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
        """Return the file of an option such as "model/tiny"."""
        group, name = posixpath.split(without_suffix(option))
        found = [file for folder in self.folders if (file := yaml_files(folder / group).get(name))]
        if len(found) < 2 or found[0].read_bytes() == found[-1].read_bytes():
            return found[-1] if found else None
        hidden = "lm's own" if found[1].is_relative_to(self.ours) else f"the {found[1]}"
        # ./conf may belong to another project. A key that is not lm's, and not a typo for one, is a sign of that.
        for key in _values(found[0], read_yaml(found[0]), group) if found[0].is_relative_to(LOCAL) else ():
            key = key.replace("optim.options.", "optim.")
            if not is_key(key) and not difflib.get_close_matches(key, KEYS, cutoff=0.9):
                warn_once(
                    f"{found[0]} seems to be another project's, since lm has no key {key}. "
                    f"{group}={name} uses {hidden} file instead."
                )
                return found[1]
        note_once(f"{group}={name} uses {found[0]} instead of {hidden} file.")
        return found[0]

    def compose(self, group: str, name: object) -> list[OptionFile]:
        """Return the files that make up an option, with the weakest first."""
        if not isinstance(name, str) or not (files := self._files(f"{group}/{name}")):
            raise UserError(f"{group}={name} is not valid: it must be one of {', '.join(self.options(group))}.")
        return files

    def _with_defaults(self, option: str, included_by: tuple[Path, ...] = ()) -> list[OptionFile]:
        """Return an option's file and those that its defaults list names, in the order that Hydra would merge them."""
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
        if group == "optim" and name in BUILT_IN_OPTIMIZERS:
            own.values.setdefault("optim.name", name)
        for key in own.values:
            if not is_key(key):
                raise unknown_key(key, f" in {path}")

        entries = content.get("defaults") or []
        require(isinstance(entries, list), f"{path}: defaults", entries, "a list")
        # An entry such as `optional arch: gpt2` has the keyword "optional", and names the option "arch/gpt2".
        listed: list[tuple[list[str], str]] = []
        for entry in entries:
            if not isinstance(entry, dict):
                listed.append(([], str(entry)))
                continue
            for phrase, names in entry.items():
                *keywords, folder = str(phrase).split(" ")
                listed += [(keywords, f"{folder}/{each}") for each in as_list(names) if each is not None]
        files: list[OptionFile] = []
        for keywords, named in listed:
            option = posixpath.normpath(posixpath.join(group, named)).lstrip("/")
            included = [own] if named == "_self_" else self._files(option, (*included_by, path))
            if not included and "optional" not in keywords:
                raise UserError(f"The defaults of {path} name {option}, which does not exist. Correct that entry.")
            # An option is composed by itself, so `override` has nothing to replace. The file builds on that entry.
            at = files.index(own) if "override" in keywords and own in files else len(files)
            files[at:at] = included
        return files if own in files else [*files, own]


def _values(path: Path, content: dict[Any, Any], group: str) -> dict[str, Any]:
    """Return a file's values by dotted key. They go in the section of its `# @package` line, or else where they fit."""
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
