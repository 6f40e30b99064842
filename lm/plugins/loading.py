"""Running a plug-in's snapshot as a private package, noting the files that it reads, and showing its errors."""

import ast
import functools
import importlib.abc
import importlib.util
import inspect
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from lm.errors import UserError
from lm.files import file_digest, user_path
from lm.plugins.decorators import collecting
from lm.plugins.snapshot import Code, Module, is_library, is_standard, read_helper

MOST_FRAMES = 4
PRIVATE_PACKAGE = "lm_plugin_"  # Each plug-in runs in a package that has this name and a number.
MATHEMATICS = "lm.model.", "lm.ops.", "lm.training.optimizers."


class PluginError(UserError):
    """An error in the user's code. Its message already shows the lines that failed."""


sources_run: dict[str, Module] = {}  # These are the plug-ins' modules, by file, as they were when they ran.


@contextmanager
def blaming(who: str, hint: str = "", only_own_lines: bool = False) -> Iterator[None]:
    """Report an error at the user's own lines. `hint` is for one that arose in lm or torch instead."""
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        lines = users_lines(error)
        if not lines and (only_own_lines or isinstance(error, UserError)):
            raise
        what = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        where = lines or (f"\n{hint}" if hint else "")
        raise PluginError(f"{who} failed. {plain_names(what)}{where}") from error


def users_lines(error: BaseException) -> str:
    """Return the part of the traceback that is in the user's code, for the end of a message."""
    shown = []
    for file, line, function, text in traceback.extract_tb(error.__traceback__):
        generated = (
            file.startswith("<") and not file.startswith(("<stdin", "<string", "<ipython"))
        ) or "inductor" in file
        if source := sources_run.get(file):
            text = "".join(source.text.split("\n")[line - 1 : line]).strip()
            for start, origin, first_line in reversed(source.excerpts):
                if start <= line:
                    file, line = origin, line - start + first_line
                    break
        elif generated or is_library(Path(file)):
            continue
        shown.append(f'\n  File "{file}", line {line}, in {function}' + (f"\n    {text}" if text else ""))
    return "".join(shown[-MOST_FRAMES:])


def plain_names(text: str) -> str:
    """Remove the private package from the names of a plug-in's modules, so that they read as the user wrote them."""
    return re.sub(rf"{PRIVATE_PACKAGE}\d+\.", "", text)


def require_unpatched() -> None:
    """Refuse a monkeypatch of lm. It would be lost in a job's own process, or else pass for the baseline."""
    for module in [module for name, module in sys.modules.items() if name.startswith(MATHEMATICS)]:
        defined = [kind for kind in vars(module).values() if getattr(kind, "__module__", None) == module.__name__]
        owners: list[Any] = [module, *filter(inspect.isclass, defined)]
        for owner in owners:
            for name, member in vars(owner).items():
                function = vars(member).get("forward") if inspect.isclass(member) else member
                if not isinstance(function, FunctionType):
                    continue
                file = function.__code__.co_filename
                by_a_dataclass = name.startswith("__") and file == "<string>"
                if not (by_a_dataclass or file.startswith("<frozen") or is_library(Path(file))):
                    raise UserError(
                        f"{owner.__name__}.{name} has been replaced by code in {file}. lm cannot tell such a run from "
                        "the baseline. Write the change as an @lm.idea that edits the model it is given."
                    )


MARK = "__lm_package__"  # Each module of a plug-in has its `Package` in this global.
SYSTEM_FOLDERS = "/dev/", "/etc/", "/proc/", "/sys/"
SOURCE_READERS = "_find_and_load", "updatecache", "read_helper"  # These functions open source files, and not data.
OPENED_OUTSIDE_PYTHON = ".safetensors", ".parquet", ".arrow", ".feather", ".h5", ".model"

_numbers = itertools.count()
_packages: dict[Code, "Package"] = {}


def loaded(code: Code) -> "Package":
    if code not in _packages:
        _watch_files()
        _packages[code] = Package(code)
    return _packages[code]


def files_read(codes: Iterable[Code], options: Iterable[object], trial: Callable[[], object]) -> dict[Path, str]:
    """Return the digest of each file that those plug-ins read as they load and during `trial`."""
    codes = set(codes)
    for code in codes:
        if code in _packages and _packages[code].read:  # It may still hold the files' old contents.
            del _packages[code]
    packages = [loaded(code) for code in codes]
    trial()
    read = {path for package in packages for path in package.read - package.written}
    texts = [*options, *(text for code in codes for text in code.constants())]
    named = [user_path(text) for text in texts if isinstance(text, str) and text.endswith(OPENED_OUTSIDE_PYTHON)]
    folders = [Path.cwd(), *(Path(code.main.file).absolute().parent for code in codes)]
    read.update(folder / name for folder in folders for name in named)
    # `from_pretrained` reads the weights beside a config.json without Python's `open`.
    for settings in [path for path in read if path.name == "config.json"]:
        read.update(settings.parent.glob("*.safetensors"))
    return {path: file_digest(path) for path in sorted(read) if path.is_file()}


class Package(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """A plug-in that has been run. It is also the importer of its own modules."""

    def __init__(self, code: Code) -> None:
        self.name = f"{PRIVATE_PACKAGE}{next(_numbers)}"
        self.main = code.main
        self.sources = {module.name: module for module in (code.main, *code.helpers)}
        self.read: set[Path] = set()
        self.written: set[Path] = set()
        # While it loads, its helpers can also be imported under their plain names, which a pickle uses.
        paths = [module.name.split(".") for module in code.helpers]
        self._lent = {".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)}
        hidden = {name: sys.modules.pop(name) for name in self._lent & sys.modules.keys()}
        sys.meta_path.insert(0, self)
        try:
            with collecting() as self.declared, blaming(f"The plug-in {code.main.file}"):
                self.module = importlib.import_module(f"{self.name}.{code.main.name}")
        finally:
            while self._lent:
                sys.modules.pop(self._lent.pop(), None)
            sys.modules.update(hidden)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in self._lent:
            return ModuleSpec(name, self)
        package, _, inner = name.partition(".")
        if package != self.name:
            return None
        if source := self.sources.get(inner):
            return importlib.util.spec_from_file_location(name, source.file, loader=self)
        is_bare_folder = not inner or any(other.startswith(f"{inner}.") for other in self.sources)
        return ModuleSpec(name, None, is_package=True) if is_bare_folder else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in self._lent:
            sys.modules[module.__name__] = importlib.import_module(f"{self.name}.{module.__name__}")
            return
        source = self.sources[module.__name__.partition(".")[2]]
        sources_run[source.file] = source
        if self.main.name.startswith(f"{source.name}.") and source.tree().body:  # No fingerprint covers this file.
            self.read.add(Path(source.file))
        # A plug-in called random.py or muon.py can still import the library of that name.
        own_names = {name.partition(".")[0] for name in self.sources if name != source.name and not is_standard(name)}
        tree = _PrivateImports(self.name, own_names).visit(source.tree())
        vars(module)[MARK] = self
        exec(compile(ast.fix_missing_locations(tree), source.file, "exec", dont_inherit=True), vars(module))

    def is_package(self, name: str) -> bool:
        return self.sources[name.partition(".")[2]].is_package

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        """A plug-in calls this in place of importlib's. A module that the snapshot lacks counts as a data file."""
        name = importlib.util.resolve_name(name, package).removeprefix(f"{self.name}.")
        if name not in self.sources and (helper := read_helper(name, self.main)):
            for module in helper.main, *helper.helpers:
                if self.sources.setdefault(module.name, module) is module:
                    self.read.add(Path(module.file))
        return importlib.import_module(f"{self.name}.{name}" if name in self.sources else name)


@dataclass
class _PrivateImports(ast.NodeTransformer):
    """Points imports at the plug-in's package. They stay import statements, which torch.compile can follow."""

    package: str
    own_names: set[str]

    def visit_Import(self, node: ast.Import) -> ast.Import:
        aliases = []
        for alias in node.names:
            top = alias.name.partition(".")[0]
            if top not in self.own_names:
                aliases.append(alias)
                continue
            aliases.append(ast.alias(f"{self.package}.{alias.name}", alias.asname or top))
            if not alias.asname:  # `import a.b` binds a
                aliases.append(ast.alias(f"{self.package}.{top}", top))
        node.names = aliases
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom:
        if node.module and not node.level and node.module.partition(".")[0] in self.own_names:
            node.module = f"{self.package}.{node.module}"
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) in ("import_module", "importlib.import_module"):
            node.func = ast.Attribute(ast.Name(MARK, ast.Load()), "import_module", ast.Load())
        return self.generic_visit(node)


@functools.cache
def _watch_files() -> None:
    sys.addaudithook(_note_open)


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    """Record a file that a plug-in opens, by itself or through a library."""
    if event != "open" or isinstance(arguments[0], int):
        return
    frame = sys._getframe()
    while frame.f_code.co_name not in SOURCE_READERS and MARK not in frame.f_globals and frame.f_back:
        frame = frame.f_back
    if not (package := frame.f_globals.get(MARK)):
        return
    file, _, flags = arguments
    path = Path(os.fsdecode(file)).absolute()
    if path.parent.name == "__pycache__" and path.suffix == ".pyc":  # The plug-in loads code by its path.
        path = Path(importlib.util.source_from_cache(str(path)))
    if not is_library(path) and not str(path).startswith(SYSTEM_FOLDERS):
        writes = flags & (os.O_WRONLY | os.O_RDWR)
        (package.written if writes else package.read).add(path)
