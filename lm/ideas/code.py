"""A plug-in's source, read once. What is hashed, run in each process and kept with a run is this one snapshot."""

import ast
import functools
import importlib
import importlib.abc
import importlib.util
import sys
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from lm.errors import UserError
from lm.files import user_path
from lm.ideas.blame import Excerpt, blaming, is_library, remember
from lm.ideas.declare import Declared, collecting
from lm.ideas.fingerprint import reachable_outline
from lm.source import digest, outline

MOST_MODULES = 200


@dataclass(frozen=True)
class Module:
    name: str
    file: str
    text: str
    excerpts: tuple[Excerpt, ...] = ()  # where its lines first stood, if it was pieced together

    @property
    def is_package(self) -> bool:
        return Path(self.file).name == "__init__.py"

    @property
    def relative_path(self) -> Path:
        *packages, last = self.name.split(".")
        return Path(*packages, last, "__init__.py") if self.is_package else Path(*packages, f"{last}.py")

    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.text, self.file)
        except (SyntaxError, ValueError) as error:
            line = f", line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[union-attr]
            raise UserError(f"{self.file}{line} is not valid Python: {getattr(error, 'msg', error)}.") from error

    def imports(self) -> Iterator[str]:
        """Every name that may be a module which it imports, at any depth."""
        for node in ast.walk(self.tree()):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (base := self.absolute(node)):
                yield from (f"{base}.{alias.name}" for alias in node.names)

    def absolute(self, node: ast.ImportFrom) -> str:
        """The module that it imports from. Empty where there can be none, which running it will report."""
        package = self.name if self.is_package else self.name.rpartition(".")[0]
        try:
            return importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        except ImportError:
            return ""


@dataclass(frozen=True)
class Loaded:
    module: ModuleType
    declared: Declared


@dataclass(frozen=True)
class Code:
    main: Module
    helpers: tuple[Module, ...] = ()  # the user's own modules that it imports

    def load(self) -> Loaded:
        """Runs it, once in each process."""
        return _load(self)

    def fingerprint(self, symbol: str) -> str:
        """Of all that `symbol` can reach, so that an edit to another idea in the file does not count."""
        helpers = {m.name: outline(m.tree()) for m in self.helpers if not self.main.name.startswith(f"{m.name}.")}
        return digest([reachable_outline(self.main.tree(), symbol), helpers])


def read_plugin(plugin: str | Path) -> Code:
    """From a file, or the name of a module that can be imported."""
    path, name = user_path(plugin), str(plugin)
    if path.is_file():
        return read_file(path)
    if all(part.isidentifier() for part in name.split(".")) and (code := read_module(name, installed=True)):
        return code
    what = "is a folder" if path.is_dir() else "is neither a file nor a module that can be imported"
    raise UserError(f"The plug-in {plugin} {what}. Give the path of a Python file.")


def read_file(path: Path) -> Code:
    path = path.absolute()
    if path.suffix == ".ipynb":
        raise UserError(f"{path} is a notebook. Use the copy of its idea that the run keeps in its plugins folder.")
    top = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    main = read_source(path.stem.replace(".", "_"), path)
    if any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(main.tree())):
        main = read_source(".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__"), path)
    return with_helpers(main, [path.parent, top])


def read_module(name: str, installed: bool) -> Code | None:
    """None if there is no such module; without `installed`, also if it is a library's."""
    roots = [Path.cwd(), *map(Path, sys.path)] if installed else _own_folders()
    main = _find(name, roots)
    if main is None and installed and (spec := importlib.util.find_spec(name.partition(".")[0])) and spec.origin:
        top = Path(spec.origin)  # an editable install is found by a hook, and not on the path
        main = _find(name, [top.parents[top.name == "__init__.py"]])
    if main is None:
        return None
    root = Path(main.file).parents[len(main.relative_path.parts) - 1]
    return with_helpers(main, [root])


def with_helpers(main: Module, folders: Sequence[Path] = ()) -> Code:
    found: dict[str, Module | None] = {main.name: main}
    waiting, own_folders = [main.name, *main.imports()], _own_folders()
    while waiting:
        name = waiting.pop()
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        waiting += [parent] if parent else []
        if name in found or top in sys.stdlib_module_names or top in ("lm", "torch"):
            continue
        own_package = top == main.name.partition(".")[0]
        roots = [*(folder for folder in folders if own_package or not is_library(folder)), *own_folders]
        found[name] = module = _find(name, roots)
        waiting += module.imports() if module else []
        if module and sum(map(bool, found.values())) > MOST_MODULES:
            raise UserError(
                f"{main.file} imports over {MOST_MODULES} files that are not installed, such as {module.file}. "
                "Each run would keep a copy. Import less, or install that package with pip."
            )
    return Code(main, tuple(module for _, module in sorted(found.items()) if module and module is not main))


def _own_folders() -> list[Path]:
    return [
        folder for folder in (Path.cwd(), *(Path(entry).absolute() for entry in sys.path)) if not is_library(folder)
    ]


def _find(name: str, roots: Sequence[Path]) -> Module | None:
    places = (root.joinpath(*name.split(".")) for root in roots)
    files = (file for place in places for file in (place / "__init__.py", place.with_name(f"{place.name}.py")))
    return next((read_source(name, file.absolute()) for file in files if file.is_file()), None)


def read_source(name: str, path: Path) -> Module:
    try:
        with tokenize.open(path) as file:
            return Module(name, str(path), file.read())
    except (SyntaxError, UnicodeError) as error:
        raise UserError(f"{path} is not Python source saved as UTF-8 ({error}). Save it as that.") from error


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the snapshot's modules, whatever has become of their files."""

    def __init__(self, modules: dict[str, Module]) -> None:
        self.modules = modules
        self.packages = {name.rsplit(".", up)[0] for name in modules for up in range(1, name.count(".") + 1)}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if module := self.modules.get(name):
            folders = [str(Path(module.file).parent)] if module.is_package else None
            return importlib.util.spec_from_file_location(
                name, module.file, loader=self, submodule_search_locations=folders
            )
        return ModuleSpec(name, None, is_package=True) if name in self.packages else None  # it has no __init__.py

    def exec_module(self, module: ModuleType) -> None:
        source = self.modules[module.__name__]
        remember(source.file, source.text, source.excerpts)
        exec(compile(source.text, source.file, "exec", dont_inherit=True), vars(module))


@functools.cache
def _load(code: Code) -> Loaded:
    # Under a name of its own, a file called random.py or test.py hides nothing.
    name = code.main.name if "." in code.main.name or code.main.is_package else f"lm_plugin_{digest(repr(code))}"
    importer = _Importer({module.name: module for module in code.helpers} | {name: code.main})
    hidden = {name: sys.modules.pop(name) for name in {*importer.modules, *importer.packages} & sys.modules.keys()}
    sys.meta_path.insert(0, importer)
    try:
        with collecting() as declared, blaming(f"The plug-in {code.main.file}"):
            return Loaded(importlib.import_module(name), declared)
    finally:
        sys.modules.update(hidden)
        sys.meta_path.remove(importer)
        sys.meta_path.append(importer)  # for imports inside its functions
