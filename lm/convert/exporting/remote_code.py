"""A model that no stock architecture expresses travels with lm's code and its ideas', for `trust_remote_code`."""

import ast
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm.convert.architectures import shape_settings
from lm.convert.exporting import plugin_api
from lm.errors import UserError
from lm.ideas.chosen import Ideas
from lm.model.transformer import Transformer
from lm.plugins.catalog import Definition
from lm.plugins.snapshot import Module, reachable_statements
from lm.source import file_of

API = "convert.exporting.plugin_api"
TRAVELS = "lm.model.", "lm.ops."
ENTRY = "modeling_lm"
OWN_IMPORT = re.compile(r"^( *from )lm\.([\w.]+)(?= import )", re.MULTILINE)


def write_code(folder: Path, model: Transformer, ideas: Ideas) -> dict[str, Any]:
    """Return the settings that go with it. The files lie side by side, as transformers follows no subfolders."""
    sources: dict[str, str] = {}  # by flat module name
    _collect(f"convert.exporting.{ENTRY}", sources)
    of_ideas = {}
    for number, (name, choice) in enumerate(sorted(ideas.chosen.items())):
        function = _collect_idea(name, choice.definition, f"idea{number}_", sources)
        tuples = [key for key, option in choice.definition.options.items() if option.passed([]) == ()]
        of_ideas[name] = {"function": function, "options": choice.options, "tuples": tuples}
    imports = "".join(f"from .{name} import __doc__ as _\n" for name in sources if name != ENTRY)
    sources[ENTRY] += "\n\n# This runs the ideas' files. Also, early transformers 5 loads only the files named here.\n"
    sources[ENTRY] += imports
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source, encoding="utf-8")
    return {
        "model_type": "lm",
        "architectures": ["LmForCausalLM"],
        "auto_map": {"AutoConfig": f"{ENTRY}.LmConfig", "AutoModelForCausalLM": f"{ENTRY}.LmForCausalLM"},
        "lm_settings": asdict(model.config.explicit()),
        "eod_id": model.eod_id,
        "lm_ideas": of_ideas,
        "lm_ideas_seed": ideas.seed,
        "lm_cacheable": model.cacheable,
        "lm_buffer_shapes": {name: model.get_buffer(name).shape for name in sorted(model.additions.empty_buffers)},
        **shape_settings(model.config),  # other tools look for these
        "max_position_embeddings": model.max_length,
    }


def _collect_idea(name: str, definition: Definition, prefix: str, sources: dict[str, str]) -> str:
    """Add its files, and return the key of its function in plugin_api.IDEAS."""
    if definition.pickled:
        raise UserError(
            f"The idea {name} has no source that an export could carry. Put it in a file, and add --plugin FILE."
        )
    modules = [definition.code.main, *definition.code.helpers]
    flat = {module.name: prefix + re.sub(r"\W", "_", module.name, flags=re.ASCII) for module in modules}
    for module in modules:
        tree = module.tree()
        if module is definition.code.main:  # the file's other ideas, and its script, stay with their owner
            tree.body = reachable_statements(tree, name)
        _add(flat[module.name], ast.unparse(_Relocated(definition, module, flat).visit(tree)) + "\n", sources)
    file = definition.function.__code__.co_filename
    for module in modules:
        if module.file == file:
            return f"{flat[module.name]}.{name}"
    raise UserError(f"The idea {name} is defined in {file}, which the export cannot carry. Give that file as --plugin.")


def _collect(module: str, sources: dict[str, str]) -> None:
    """Add a module of lm and all that it imports from lm, with those imports made relative."""
    if (name := _flat_name(module)) not in sources:
        _add(name, file_of(f"lm.{module}").read_text(encoding="utf-8"), sources)


def _add(name: str, source: str, sources: dict[str, str]) -> None:
    sources[name] = OWN_IMPORT.sub(lambda found: f"{found[1]}.{_flat_name(found[2])}", source)
    for _, imported in OWN_IMPORT.findall(source):
        _collect(imported, sources)


def _flat_name(module: str) -> str:
    return ENTRY if module.endswith(ENTRY) else "lm_" + module.replace(".", "_")


class _Relocated(ast.NodeTransformer):
    """Makes the imports of lm, and of the user's other files, relative."""

    def __init__(self, definition: Definition, module: Module, flat: dict[str, str]) -> None:
        self.definition = definition
        self.module = module
        self.flat = flat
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
            elif self._is_one_file(alias):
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
        is_of_lm = isinstance(node.value, ast.Name) and node.value.id in self.names_of_lm
        if is_of_lm and node.attr not in plugin_api.__all__:
            self._refuse(f"lm.{node.attr}", "Do without it.")
        return self.generic_visit(node)

    def _is_one_file(self, alias: ast.alias) -> bool:
        """Whether `import` binds just that file of the user's, and no package."""
        has_submodules = any(other.startswith(f"{alias.name}.") for other in self.flat)
        return alias.name in self.flat and bool(alias.asname or "." not in alias.name) and not has_submodules

    def _refuse(self, what: str, hint: str) -> None:
        raise UserError(f"The idea {self.definition.name} cannot be exported: {self.module.file} uses `{what}`. {hint}")
