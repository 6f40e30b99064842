"""The run folder: where its files are, and reading them back as they were meant. It needs no torch."""

import copy
import functools
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import filelock
import yaml
from safetensors import SafetensorError, safe_open

from lm.data.speakers import usual_name
from lm.errors import Damaged, UserError
from lm.files import make_output_folder, matching_paths, write_json, write_text
from lm.keys import Kind, flatten
from lm.privacy import without_credentials
from lm.schema import PATH_KEYS, keys_of
from lm.storage.records import Failure, Manifest, Measurement, Measures, Record, Result, adapter, read_record

SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # in Python, parsing is most of a large report's time
MOST_REPEATED = 20_000


@functools.lru_cache(1024)
def _load_yaml(text: bytes) -> Any:
    if b"*" in text:
        require_few_repeats(yaml.compose(text, SAFE_LOADER))
    return yaml.load(text, SAFE_LOADER)


def require_few_repeats(root: yaml.Node | None) -> None:
    """Refuse YAML whose aliases would expand to a huge size."""
    seen = set()
    repeated = 0
    waiting = [root] if root else []
    while waiting:
        node = waiting.pop()
        repeated += id(node) in seen
        seen.add(id(node))
        if repeated > MOST_REPEATED:
            raise yaml.YAMLError(f"its aliases (*name) repeat more than {MOST_REPEATED:,} values")
        if isinstance(node, yaml.MappingNode):
            waiting += [part for entry in node.value for part in entry]
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value


@functools.cache
def defaults_by_version() -> dict[int, dict[str, Any]]:
    return yaml.safe_load(Path(__file__).with_name("stored_defaults.yaml").read_bytes())


def was_written_by_lm(config: Mapping[str, Any]) -> bool:
    """A config that has every key was written by lm, since no one does that by hand."""
    return flatten(config).keys() >= defaults_by_version()[1].keys()


def as_stored(config: Mapping[str, Any]) -> dict[str, Any]:
    """Add every key that it lacks, and hide any credential that an earlier lm wrote into it."""
    filled = copy.deepcopy(dict(config))
    for defaults in defaults_by_version().values():
        for key, value in defaults.items():
            section, name = _place_of(key, filled)
            section.setdefault(name, copy.copy(value))
    for key in keys_of(Kind.SECRET):
        section, name = _place_of(key, filled)
        if name in section:
            section[name] = without_credentials(section[name])
    return filled


def _place_of(key: str, config: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the section that holds a dotted key, and its name there."""
    prefix, _, name = key.rpartition(".")
    section = config.setdefault(prefix, {}) if prefix else config
    return section if isinstance(section, dict) else {}, name


FORMAT_VERSIONS: dict[type, int] = {Manifest: 3, Result: 2, Failure: 2, Measures: 1}  # of manifest.json and so on
GROUPS = "model", "model/arch", "data", "optim", "hardware"
DAMAGE = (OSError, ValueError, TypeError, KeyError, AttributeError)  # what reading a damaged run can raise
BY_SOURCE = "val_bpb_by_source."  # With a source's name, this names its score as a measure.
TRIALS_FOLDER = ".trials"  # reports pass over hidden folders
START_OVER = "Restore it from a copy, or delete the run's folder to train it again."

Status = Literal["finished", "diverged", "failed", "unfinished"]


@dataclass(frozen=True)
class RunFolder:
    """The files of one run. `lm runs` and the report both read a run through this."""

    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def plugins(self) -> Path:
        """Copies of the user's code that the run used."""
        return self.path / "plugins"

    def plugin_copy(self, number: int, plugin: str) -> Path | None:
        """Find the copy of the file or module that is at that place in the run's `plugins`."""
        path = Path(plugin)
        is_file = "/" in plugin or path.suffix == ".py"
        names = [*path.parent.parts, path.stem.replace(".", "_")] if is_file else plugin.split(".")
        ends = [Path(*names[start:]) for start in range(path.is_absolute(), len(names))]
        places = (folder / end for folder in (self.plugins / str(number), self.plugins) for end in ends)
        return next((file for at in places for file in (Path(f"{at}.py"), at / "__init__.py") if file.is_file()), None)

    def checkpoint(self, name: Literal["last", "best"]) -> Path:
        return self.path / "checkpoints" / f"{name}.ckpt"

    def exists(self) -> bool:
        return (self.path / "manifest.json").is_file() and (self.path / "config.yaml").is_file()

    def has_result(self) -> bool:
        with suppress(Damaged, NotADirectoryError):
            return bool(self.result())
        return False

    def has_model(self) -> bool:
        """Tell whether its model is whole, as far as that shows without loading it."""
        with suppress(OSError, ValueError, SafetensorError), safe_open(self.model / "model.safetensors", "numpy"):
            json.loads((self.model / "config.json").read_bytes())
            return any(file.stat().st_size for file in self.model.glob("*tokenizer*"))
        return False

    def status(self) -> Status:
        """A run is unfinished while its last checkpoint can restore a damaged result or a lost model."""
        can_mend = self.checkpoint("last").is_file()
        if self.has_result():
            return "unfinished" if can_mend and not self.has_model() else "finished"
        if (self.path / "result.json").is_file() and not can_mend:
            self.result()  # This raises on the damage, since training from the start would overwrite the model.
        if failure := self.failure():
            return "diverged" if failure.diverged else "failed"
        return "unfinished"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The system frees the lock when its holder dies."""
        make_output_folder(self.path)
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training {self.path}. Wait for it, stop it, or choose another run.name."
            ) from None
        with held:
            yield

    def config(self) -> dict[str, Any]:
        """Read its config, with every key, and with paths that follow a moved project."""
        path = self.path / "config.yaml"
        try:
            config = _parse(path.read_bytes())
        except FileNotFoundError:
            raise Damaged(f"{path} is missing. {START_OVER}") from None
        except yaml.YAMLError as error:
            raise Damaged(f"{path} is damaged ({' '.join(str(error).split())}). {START_OVER}") from error
        # The seed is written last. A file that is cut short is still YAML, and its lost keys would pass for defaults.
        if not isinstance(config, dict) or not isinstance(config.get("seed"), int):
            raise Damaged(f"{path} is damaged: it has no seed. {START_OVER}")
        config = as_stored(config)
        for key in *PATH_KEYS, "plugins", "run.root":
            section, name = _place_of(key, config)
            section[name] = self._located(section.get(name))
        return config

    def _located(self, path: Any) -> Any:
        """A file that is gone may have moved along with the run."""
        if isinstance(path, list):
            return list(map(self._located, path))
        with suppress(Damaged):
            if str(path).startswith("/") and not matching_paths(path) and (origin := self.manifest().folder):
                moved = os.path.normpath(self.path.absolute() / os.path.relpath(path, origin))
                return moved if matching_paths(moved) else path
        return path

    def write_config(self, config: Mapping[str, Any]) -> None:
        seed_last = dict(sorted(config.items(), key=lambda item: item[0] == "seed"))
        write_text(self.path / "config.yaml", yaml.safe_dump(seed_last, sort_keys=False, allow_unicode=True))

    def manifest(self) -> Manifest:
        """Read it without any credential that an earlier lm stored in its command."""
        manifest = self._read(Manifest, START_OVER)
        return replace(manifest, command=without_credentials(manifest.command))

    def result(self) -> Result:
        resuming = f"Make it again with run.resume={shlex.quote(str(self.path))}"
        hint = resuming if self.checkpoint("last").is_file() else START_OVER
        return self._read(Result, hint)

    def failure(self) -> Failure | None:
        """Read why it failed. A damaged file gives None, since another attempt finds the failure again."""
        with suppress(Damaged):
            return self._failure()
        return None

    def crashed(self) -> bool:
        failure = self.failure()
        return failure is not None and failure.crashed

    def outcome(self) -> tuple[Result | None, Failure | None]:
        """Read how the run ended: its result, or else its failure. Unlike `status`, this reports any damage."""
        return (self.result(), None) if (self.path / "result.json").is_file() else (None, self._failure())

    def _failure(self) -> Failure | None:
        if not (self.path / "failure.json").is_file():
            return None
        failure = self._read(Failure, "Repeat the run's command, which tries it again.")
        return replace(failure, message=without_credentials(failure.message))

    def stored_measures(self) -> dict[str, Measurement]:
        """A damaged file counts as empty, since measuring makes it again."""
        with suppress(Damaged):
            return self._read(Measures, "").measures
        return {}

    def write(self, record: Manifest | Result | Failure | Measures) -> None:
        kind = type(record)
        write_json(self.path / f"{kind.__name__.lower()}.json", asdict(record), FORMAT_VERSIONS[kind])

    def note_failure(self, error: Exception) -> None:
        with suppress(OSError):  # the failure may be a full disk
            self.write(Failure.of(error))

    def clear_failure(self) -> None:
        (self.path / "failure.json").unlink(missing_ok=True)

    def metrics(self) -> list[dict[str, float]]:
        """The logged rows, without a last line that a crash cut short."""
        path = self.path / "metrics.jsonl"
        rows = []
        for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.is_file() else [], start=1):
            if not line.strip():
                continue
            try:
                row = adapter(dict[str, int | float | None]).validate_json(line, strict=True)
            except ValueError:
                row = {}
            if row.get("step") is None:
                raise Damaged(
                    f"{path} is damaged: each line must have a step, and only numbers. Remove its line {number}."
                )
            rows.append({name: value for name, value in row.items() if value is not None})
        return rows

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Drop the rows from `step` on, which the run will log again."""
        self.write_metrics([row for row in self.metrics() if row["step"] < step] if step else [])

    def write_metrics(self, rows: list[dict[str, float]]) -> None:
        write_text(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def _read(self, kind: type[Record], hint: str) -> Record:
        return read_record(self.path / f"{kind.__name__.lower()}.json", FORMAT_VERSIONS[kind], kind, hint)


def _parse(text: bytes) -> Any:
    """Parse by section, since runs have most of those in common. The result is shared, and must not be changed."""
    with suppress(yaml.YAMLError, AttributeError):  # such as an alias to another section
        sections = map(_load_yaml, re.split(rb"(?<=\n)(?=[a-z])", text))
        return {key: value for section in sections for key, value in section.items()}
    return _load_yaml(text)


def run_folders(folder: Path, also: str = "") -> Iterator[Path]:
    """Find the runs at any depth, but not in hidden folders. `also` names one more file that marks a run."""
    visited = set()
    for parent, children, files in os.walk(folder, followlinks=True):
        path = Path(parent)
        children[:] = sorted(child for child in children if not child.startswith("."))
        if (real := path.resolve()) in visited:
            children.clear()
        elif {"manifest.json", "result.json", also}.intersection(files):
            children.clear()
            yield path
        visited.add(real)


def folder_name(label: str, seed: int, run_id: str) -> str:
    plain = re.sub(r"[^\w.+-]+", "-", label.replace("=", "_"))
    short = plain.encode()[:100].decode(errors="ignore")
    return f"{short.strip('-')}-seed{seed}-{run_id}".lstrip("-.")


def folders_by_id(parent: Path) -> dict[str, Path]:
    return {path.name.rpartition("-")[2]: path for path in sorted(parent.glob("*-*"), reverse=True)}


def masking(settings: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """List what a run leaves out of its loss. Scores on the trained tokens compare only where this agrees."""
    roles, symbols = (settings[f"loss.ignore_{kind}"] or () for kind in ("roles", "symbols"))
    return frozenset([*(("role", usual_name(role)) for role in roles), *(("symbol", symbol) for symbol in symbols)])
