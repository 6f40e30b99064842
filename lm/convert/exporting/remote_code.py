"""A model that no stock architecture expresses travels with lm's code and its ideas', for `trust_remote_code`."""

import ast
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lm.convert.exporting import plugin_api
from lm.errors import UserError
from lm.ideas.chosen import Ideas
from lm.model.transformer import Transformer
from lm.plugins.catalog import Definition
from lm.plugins.snapshot import Module, reachable_statements
from lm.source import PACKAGE

API = "convert.exporting.plugin_api"
TRAVELS = "lm.model.", "lm.ops."
ENTRY = "modeling_lm"
OWN_IMPORT = re.compile(r"^(\s*from )lm\.([\w.]+)(?= import )", re.MULTILINE)


@dataclass(frozen=True)
class IdeaCode:
    sources: dict[str, str]  # by flat module name; imports from lm are still absolute
    settings: dict[str, dict[str, Any]]  # by idea: the key of its function in plugin_api.IDEAS, and its options


def idea_code(ideas: Ideas) -> IdeaCode:
    sources, settings = {}, {}
    for number, (name, choice) in enumerate(sorted(ideas.chosen.items())):
        definition, code = choice.definition, choice.definition.code
        if definition.pickled:
            raise UserError(
                f"The idea {name} has no source that an export could carry. Put it in a file, and add --plugin FILE."
            )
        flat = {
            m.name: f"idea{number}_" + re.sub(r"\W", "_", m.name, flags=re.ASCII) for m in (code.main, *code.helpers)
        }
        for module in code.main, *code.helpers:
            tree = module.tree()
            if module is code.main:  # the file's other ideas, and its script, stay with their owner
                tree.body = reachable_statements(tree, name)
            sources[flat[module.name]] = ast.unparse(_Relocated(definition, module, flat).visit(tree)) + "\n"
        file = definition.function.__code__.co_filename
        home = next((m for m in (code.main, *code.helpers) if m.file == file), None)
        if home is None:
            raise UserError(
                f"The idea {name} is defined in {file}, which the export cannot carry. Give that file as --plugin."
            )
        tuples = [key for key, option in definition.options.items() if option.passed([]) == ()]
        settings[name] = {"function": f"{flat[home.name]}.{name}", "options": choice.options, "tuples": tuples}
    return IdeaCode(sources, settings)


class _Relocated(ast.NodeTransformer):
    """Makes the imports of lm, and of the user's other files, relative."""

    def __init__(self, definition: Definition, module: Module, flat: dict[str, str]) -> None:
        self.definition, self.module, self.flat = definition, module, flat
        self.packages = {"lm", *(name.partition(".")[0] for name in flat)}
        self.names_of_lm = {"lm"}

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements = []
        for alias in node.names:
            if alias.name.partition(".")[0] not in self.packages:
                statements.append(ast.unparse(ast.Import([alias])))
            elif alias.name == "lm":
                self.names_of_lm.add(alias.asname or "lm")
                statements.append(f"from . import lm_{API.replace('.', '_')} as {alias.asname or 'lm'}")
            elif (
                alias.name in self.flat
                and (alias.asname or "." not in alias.name)
                and not self._has_submodules(alias.name)
            ):
                statements.append(f"from . import {self.flat[alias.name]} as {alias.asname or alias.name}")
            else:
                self._refuse(f"import {alias.name}", f"Write `from {alias.name} import NAME`.")
        return ast.parse("\n".join(statements)).body

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        base = self.module.absolute(node)
        if base.partition(".")[0] not in self.packages:
            return [node]
        statements = []
        for alias in node.names:
            if f"{base}.{alias.name}" in self.flat:
                statements.append(f"from . import {self.flat[f'{base}.{alias.name}']} as {alias.asname or alias.name}")
            elif base in self.flat:
                statements.append(f"from .{self.flat[base]} import {ast.unparse(alias)}")
            elif base.startswith(TRAVELS) or (base == "lm" and alias.name in plugin_api.__all__):
                statements.append(f"from {f'lm.{API}' if base == 'lm' else base} import {ast.unparse(alias)}")
            else:
                self._refuse(f"{base}.{alias.name}", "Do without it.")
        return ast.parse("\n".join(statements)).body

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if (
            isinstance(node.value, ast.Name)
            and node.value.id in self.names_of_lm
            and node.attr not in plugin_api.__all__
        ):
            self._refuse(f"lm.{node.attr}", "Do without it.")
        return self.generic_visit(node)

    def _has_submodules(self, name: str) -> bool:
        return any(other.startswith(f"{name}.") for other in self.flat)

    def _refuse(self, what: str, cure: str) -> None:
        raise UserError(f"The idea {self.definition.name} cannot be exported: {self.module.file} uses `{what}`. {cure}")


def write_code(folder: Path, model: Transformer, ideas: Ideas) -> dict[str, Any]:
    """Returns the settings that go with it."""
    config, of_ideas = model.config, idea_code(ideas)
    _copy_code(folder, of_ideas.sources)
    return {
        "model_type": "lm",
        "architectures": ["LmForCausalLM"],
        "auto_map": {"AutoConfig": f"{ENTRY}.LmConfig", "AutoModelForCausalLM": f"{ENTRY}.LmForCausalLM"},
        "lm_settings": asdict(config.explicit()),
        "eod_id": model.eod_id,
        "lm_ideas": of_ideas.settings,
        "lm_ideas_seed": ideas.seed,
        "lm_cacheable": model.additions.cacheable,
        # Other tools look for these.
        "num_hidden_layers": config.n_layers,
        "hidden_size": config.d_model,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": config.context,
    }


def _copy_code(folder: Path, of_ideas: dict[str, str]) -> None:
    """The files lie side by side, as transformers follows no subfolders."""
    sources: dict[str, str] = {}
    _collect(f"convert.exporting.{ENTRY}", sources)
    for name, source in of_ideas.items():
        _add(name, source, sources)
    names = "".join(f"from .{name} import __doc__ as _\n" for name in sources if name != ENTRY)
    sources[ENTRY] += (
        f"\n\n# This runs the ideas' files. Also, early transformers 5 loads only the files named here.\n{names}"
    )
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source, encoding="utf-8")


def _collect(module: str, sources: dict[str, str]) -> None:
    """Add a module of lm and all that it imports from lm, with those imports made relative."""
    if (name := _flat_name(module)) not in sources:
        _add(name, PACKAGE.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8"), sources)


def _add(name: str, source: str, sources: dict[str, str]) -> None:
    sources[name] = OWN_IMPORT.sub(lambda found: f"{found[1]}.{_flat_name(found[2])}", source)
    for _, imported in OWN_IMPORT.findall(source):
        _collect(imported, sources)


def _flat_name(module: str) -> str:
    return ENTRY if module.endswith(ENTRY) else "lm_" + module.replace(".", "_")
