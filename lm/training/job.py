"""A job is a config made definite: its data, hardware, length and folder. Equal jobs get the same folder."""

import functools
import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lm.config.schema import Config
from lm.data.batches import TrainingBatches
from lm.data.corpus import Corpus, prepare
from lm.errors import UserError
from lm.model.init import weightless_model
from lm.model.size import parameter_count, training_flops_per_token
from lm.ops.compiler import can_compile
from lm.runs.folder import RunFolder, flatten
from lm.runs.identity import INCIDENTAL
from lm.runs.model_folder import find_model
from lm.training.hardware import Hardware, should_compile
from lm.training.warm_start import check_fit

PACKAGE = Path(__file__).parents[1]
TRAINING_SOURCE = "ops/*.py", "model/*.py", "data/**/*.py", "training/*.py", "inference/scoring.py"
# These count through what they come to: the files' content, and the resolved hardware.
INDIRECT = "data.path", "data.val_path", "data.sha256", "tokenizer.path", "train.init_from", "hardware."


@dataclass(frozen=True)
class Origin:
    """How a job was asked for."""

    command: str = ""
    choices: dict[str, str] = field(default_factory=dict)  # of Hydra's groups
    levels: dict[str, Any] = field(default_factory=dict)  # on a sweep's axes, without the seed

    @property
    def arm_label(self) -> str:
        """Such as "ple=true qk_norm=false"."""
        shown = {key: _short(level) for key, level in self.levels.items()}
        return " ".join(level if key == "arm" else f"{key.split('.')[-1]}={level}" for key, level in shown.items())


def _short(level: object) -> str:
    if isinstance(level, str):
        return Path(level).name or level
    return f"{level:.10g}" if isinstance(level, float) else json.dumps(level, ensure_ascii=False)


@dataclass(frozen=True)
class Job:
    config: Config
    origin: Origin
    hardware: Hardware
    compile: bool
    steps: int
    tokens_per_pass: int
    parameters: int
    flops_per_token: int
    data_fingerprint: str
    code_hash: str
    id: str
    folder: RunFolder

    @property
    def label(self) -> str:
        return f"{self.origin.arm_label} seed={self.config.seed}".strip()

    @property
    def tokens(self) -> int:
        return self.steps * self.config.tokens_per_step

    @property
    def eval_every(self) -> int:
        return self.config.train.eval_every or min(-(-self.steps // 4), 1000)


@functools.cache
def code_hash() -> str:
    files = sorted(file for pattern in TRAINING_SOURCE for file in PACKAGE.glob(pattern))
    return _digest([file.read_text(encoding="utf-8") for file in files])


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def load_corpus(config: Config) -> Corpus:
    """A run that goes on from another's weights, or from its own, keeps that tokenizer."""
    source: str | Path | None = config.train.init_from
    if config.run.resume and RunFolder(Path(config.run.resume)).checkpoint("last").exists():
        source = RunFolder(Path(config.run.resume)).checkpoint("last")
    return prepare(config.data, config.tokenizer, find_model(source).tokenizer() if source else None)


def training_batches(config: Config, corpus: Corpus) -> TrainingBatches:
    ignored = config.loss.ignore_symbols, config.loss.ignore_roles
    return TrainingBatches(corpus, config.model.context, config.train.batch_size, config.seed, *ignored)


def _defining_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if not key.startswith(INCIDENTAL + INDIRECT)}


def _starting_weights(config: Config) -> str | None:
    if not config.train.init_from:
        return None
    stored = find_model(config.train.init_from)
    check_fit(config.model, stored.config)
    with stored.weights.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def plan_job(config: Config, hardware: Hardware, corpus: Corpus, origin: Origin, salt: object = None) -> Job:
    """Writes nothing. `salt` keeps apart the jobs of a sweep that would otherwise be the same run."""
    tokens_per_pass = training_batches(config, corpus).tokens_per_pass
    steps = config.train.total_steps(config.tokens_per_step, tokens_per_pass)
    model = weightless_model(config.model, corpus.tokenizer.vocab_size)
    flops = training_flops_per_token(model)
    if config.run.resume:
        folder = _resumed_folder(Path(config.run.resume), config, corpus)
        run_id = folder.manifest().id
    else:
        computed_on = hardware.device, config.hardware.ranks, hardware.precision
        inputs = corpus.fingerprint, _starting_weights(config), code_hash()
        run_id = _digest([_defining_keys(asdict(config)), computed_on, inputs, salt or None])
        folder = _folder(config, origin, run_id)
    compile = should_compile(config.hardware.compile, hardware.device, flops * steps * config.tokens_per_step)
    if config.hardware.compile == "auto" and folder.exists():  # compiling changes the rounding, so keep to the choice
        compile = folder.manifest().hardware["compiled"] and can_compile(hardware.device)
    return Job(
        config=config,
        origin=origin,
        hardware=hardware,
        compile=compile,
        steps=steps,
        tokens_per_pass=tokens_per_pass,
        parameters=parameter_count(model),
        flops_per_token=flops,
        data_fingerprint=corpus.fingerprint,
        code_hash=code_hash(),
        id=run_id,
        folder=folder,
    )


def _folder(config: Config, origin: Origin, run_id: str) -> RunFolder:
    """Only the hash identifies a run: another command may have made it under another label."""
    parent = Path(config.run.root, config.run.name)
    preset = "" if "model" in origin.levels else origin.choices.get("model", "")
    words = re.sub(r"[^\w.+-]+", "-", f"{preset} {origin.arm_label.replace('=', '_')}")
    label = words.encode()[:100].decode(errors="ignore")
    name = f"{label.strip('-')}-seed{config.seed}-{run_id}".lstrip("-.")
    return RunFolder(min(parent.glob(f"*-{run_id}"), default=parent / name))


def _resumed_folder(path: Path, config: Config, corpus: Corpus) -> RunFolder:
    folder, wanted = RunFolder(path), _defining_keys(asdict(config))
    for key, value in _defining_keys(folder.config()).items():
        if wanted.get(key, value) != value:
            raise UserError(
                f"{path} was started with {key}={value}, and cannot go on with {wanted[key]}. "
                "Leave that out, or start a new run from its weights with train.init_from."
            )
    if folder.manifest().data_fingerprint != corpus.fingerprint:
        raise UserError(f"The text is not the one {path} was started on. Restore it, or point data.path at a copy.")
    return folder
