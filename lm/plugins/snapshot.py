"""A snapshot of a plug-in's source. It is read once, so the same text is hashed, run in each job and stored."""

import ast
import functools
import importlib.util
import re
import sys
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lm.errors import UserError
from lm.files import user_path
from lm.source import PACKAGE, digest, outline

DefiningNode = ast.FunctionDef | ast.ClassDef
HARMLESS_DECORATORS = {"idea", "metric", "optimizer", "schedule", "dataclass"}
DYNAMIC_LOOKUPS = {"globals", "vars", "eval", "exec", "modules", "__subclasses__"}
MOST_MODULES = 200


def reachable_statements(tree: ast.Module, symbol: str) -> list[ast.stmt]:
    """Return the file without the functions and classes that `symbol` and the other statements never name."""
    body = [node for node in tree.body if not _is_main_guard(node)]
    # A measure's constant counts only where it is named, so that adding a measure leaves the ideas as they were.
    of_measures = set().union(*(_names(node) for node in body if "metric" in _decorators(node)))
    kept: list[ast.stmt] = []

    def is_needed(node: ast.stmt) -> bool:
        if isinstance(node, ast.Assign):
            return ast.unparse(node.targets[0]) not in of_measures - names
        if not isinstance(node, DefiningNode) or _decorators(node) - HARMLESS_DECORATORS:
            return True
        # A base class with __init_subclass__ can use a subclass that nothing names.
        registers = {
            base.name for base in kept if isinstance(base, ast.ClassDef) and "__init_subclass__" in ast.dump(base)
        }
        bases = set(map(ast.unparse, getattr(node, "bases", ())))
        return bool(node.name in names or names & DYNAMIC_LOOKUPS or bases & registers)

    while True:
        names = {symbol}.union(*map(_names, kept))
        if (needed := list(filter(is_needed, body))) == kept:
            return kept
        kept = needed


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def _decorators(node: ast.stmt) -> set[str]:
    return {ast.unparse(made).partition("(")[0].split(".")[-1] for made in getattr(node, "decorator_list", ())}


def _names(node: ast.stmt) -> set[str]:
    dynamic = re.findall(r"(?<=sys\.)modules|(?<=\.)__subclasses__", ast.unparse(node))
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}.union(dynamic)


@dataclass(frozen=True)
class Module:
    """One file of the user's code, as it was read."""

    name: str
    file: str
    text: str
    # A copy from a notebook is built from excerpts. Each has its first line here, and its original file and line.
    excerpts: tuple[tuple[int, str, int], ...] = ()

    @property
    def is_package(self) -> bool:
        return Path(self.file).name == "__init__.py"

    @property
    def relative_path(self) -> Path:
        return Path(self.name.replace(".", "/") + ("/__init__.py" if self.is_package else ".py"))

    @property
    def root(self) -> Path:
        """The folder from which it is imported."""
        return Path(self.file).absolute().parents[len(self.relative_path.parts) - 1]

    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.text, self.file)
        except (SyntaxError, ValueError) as error:
            line = getattr(error, "lineno", None) or 1
            raise UserError(f"{self.file}, line {line} is not valid Python: {error.args[0]}.") from error

    def imports(self) -> Iterator[str]:
        """Yield the name of every module that it may import, also inside functions."""
        for node in ast.walk(self.tree()):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (base := self.absolute(node)):
                yield from (f"{base}.{alias.name}" for alias in node.names)

    def absolute(self, node: ast.ImportFrom) -> str:
        """Return the full name of the module that it imports from, or "" if the import is going to fail."""
        package = self.name if self.is_package else self.name.rpartition(".")[0]
        try:
            return importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        except ImportError:
            return ""


@dataclass(frozen=True)
class Code:
    """A plug-in's code, with the user's own modules that it imports."""

    main: Module
    helpers: tuple[Module, ...] = ()

    def constants(self) -> list[object]:
        nodes = (node for module in (self.main, *self.helpers) for node in ast.walk(module.tree()))
        return [node.value for node in nodes if isinstance(node, ast.Constant)]

    def fingerprint(self, symbol: str) -> str:
        """Return a digest of all that `symbol` can reach, so that editing another idea in the file does not count.

        The order of the functions does not count either, nor does the spelling of an import.
        """
        bindings = set()
        rest = []
        for node in reachable_statements(self.main.tree(), symbol):
            if isinstance(node, ast.ImportFrom):
                bindings |= {(alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names}
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    bindings.add((alias.asname, alias.name) if alias.asname else (top, top))
            else:
                rest.append(node)
        rest.sort(key=lambda node: getattr(node, "name", ""))
        names = {symbol, "*"}.union(*map(_names, rest))
        helpers = {m.name: outline(m.tree()) for m in self.helpers if not self.main.name.startswith(f"{m.name}.")}
        return digest([[sorted(bound for bound in bindings if bound[0] in names), outline(rest)], helpers])


def read_plugin(plugin: str | Path) -> Code:
    """Read a plug-in from a file, or by the name of a module that can be imported."""
    path = user_path(plugin)
    name = str(plugin)
    if path.is_file():
        return read_file(path)
    if all(part.isidentifier() for part in name.split(".")) and (code := read_module(name, installed=True)):
        return code
    what = "is a folder" if path.is_dir() else "is neither a file nor a module that can be imported"
    raise UserError(f"The plug-in {plugin} {what}. Give the path of a Python file, or a list such as [a.py,b.py].")


def read_file(path: Path) -> Code:
    path = path.absolute()
    if path.suffix == ".ipynb":
        raise UserError(
            f"{path} is a notebook. Give the copy of its idea instead, which is in the run's plugins folder."
        )
    top = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    main = read_source(path.stem.replace(".", "_"), path)
    tree = main.tree()
    if top == path.parent and (depth := _relative_depth(tree.body)):  # A package needs no __init__.py.
        top = path.parents[min(depth, len(path.parents) - 1)]
    if _relative_depth(ast.walk(tree)):
        main = read_source(".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__"), path)
    return with_helpers(main, [path.parent, top])


def _relative_depth(nodes: Iterable[ast.AST]) -> int:
    return max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)


def read_module(name: str, installed: bool) -> Code | None:
    """Return the code of that module, or None if there is none. Libraries are searched only with `installed`."""
    roots = [Path.cwd(), *map(Path, sys.path)] if installed else _own_folders()
    main = _find(name, roots)
    if main is None and installed and (spec := importlib.util.find_spec(name.partition(".")[0])) and spec.origin:
        top = Path(spec.origin)  # An editable install is found by an import hook, and is not on sys.path.
        main = _find(name, [top.parents[top.name == "__init__.py"]])
    return with_helpers(main, [main.root]) if main else None


def read_helper(name: str, importer: Module) -> Code | None:
    """Return a module of the user's that `importer` asks for as it runs, or None if it is a library's."""
    in_own_package = name.startswith(f"{importer.name.partition('.')[0]}.")
    beside = [importer.root] if in_own_package or not is_library(importer.root) else []
    module = None if is_standard(name) else _find(name, [*beside, *_own_folders()])
    return with_helpers(module, beside) if module else None


def with_helpers(main: Module, folders: Sequence[Path] = ()) -> Code:
    found: dict[str, Module | None] = {main.name: main}
    waiting = [main.name, *main.imports()]
    outside = [*(folder for folder in folders if not is_library(folder)), *_own_folders()]
    inside = [*folders, *outside]  # A plug-in's own package counts even if it is installed.
    while waiting:
        name = waiting.pop()
        if "." in name:
            waiting.append(name.rpartition(".")[0])
        if name in found or is_standard(name):
            continue
        own_package = name.partition(".")[0] == main.name.partition(".")[0]
        found[name] = module = _find(name, inside if own_package else outside)
        waiting += module.imports() if module else []
        if module and sum(map(bool, found.values())) > MOST_MODULES:
            raise UserError(
                f"{main.file} imports over {MOST_MODULES} files that are not installed, such as {module.file}. "
                "Each run would keep a copy. Import less, or install that package with pip."
            )
    return Code(main, tuple(module for _, module in sorted(found.items()) if module and module is not main))


@functools.cache
def _library_folders() -> list[Path]:
    """Return the folders of Python, lm and torch, and any on sys.path that pip has installed packages into."""
    torch = importlib.util.find_spec("torch")
    known = [sysconfig.get_path("stdlib"), str(PACKAGE), *((torch and torch.submodule_search_locations) or ())]
    others = [entry for entry in sys.path[1:] if Path(entry).absolute() != Path.cwd()]
    installed = [entry for entry in others if any(Path(entry).glob("*.dist-info"))]
    return [Path(folder).resolve() for folder in (*known, *installed)]


@functools.cache
def is_library(path: Path) -> bool:
    """It is cached, since every plan asks about hundreds of functions, and resolving a path is slow."""
    path = path.resolve()
    return bool({"site-packages", "dist-packages"} & {*path.parts}) or any(map(path.is_relative_to, _library_folders()))


def is_standard(name: str) -> bool:
    return name.partition(".")[0] in (*sys.stdlib_module_names, "lm", "torch")


def _own_folders() -> list[Path]:
    folders = [Path.cwd(), *(Path(entry).absolute() for entry in sys.path)]
    return [folder for folder in folders if not is_library(folder)]


def _find(name: str, roots: Sequence[Path]) -> Module | None:
    for root in roots:
        place = root / name.replace(".", "/")
        for file in place / "__init__.py", Path(f"{place}.py"):
            if file.is_file():
                return read_source(name, file.absolute())
    return None


def read_source(name: str, path: Path) -> Module:
    try:
        with tokenize.open(path) as file:
            return Module(name, str(path), file.read())
    except (SyntaxError, UnicodeError) as error:
        raise UserError(f"{path} is not Python source saved as UTF-8 ({error}). Save it as that.") from error
