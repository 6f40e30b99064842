"""Reading the YAML of experiments and group options."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lm.console import explain
from lm.errors import UserError

SUFFIXES = ".yaml", ".yml"
MERGE_TAG = "tag:yaml.org,2002:merge"


def read_yaml(path: Path) -> tuple[str, dict[Any, Any]]:
    """Its text and its content, with `${...}` left for later."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        root = yaml.compose(text, yaml.SafeLoader)
        is_mapping = root is None or root.tag.endswith((":map", ":null"))
        content: Any = OmegaConf.to_container(OmegaConf.create(_with_names_as_text(text, root))) if is_mapping else None
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError) as error:
        raise UserError(f"{path} is not valid YAML, saved as UTF-8. Correct it: {error}") from error
    except OSError as error:
        raise UserError(explain(error)) from error
    if content is None:
        raise UserError(f"{path} holds no settings. Write lines of `key: value`.")
    return text, content


def _with_names_as_text(text: str, root: yaml.Node | None) -> str:
    """YAML takes arms called `off` and `no` for False, and so for one arm."""
    names = [name for name, _ in _entries(_below(_below(root, "ablation"), "arms")) if name.tag != MERGE_TAG]
    for name in names:
        name.tag, name.style = "tag:yaml.org,2002:str", '"'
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
