"""A job is a config made definite: its text, code, hardware, length and folder. Its manifest records its origin."""

import functools
import math
import platform
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from lm import __version__
from lm.data.batches import TrainingBatches
from lm.data.corpus import Corpus, find_prepared, prepare
from lm.data.history import NO_HISTORY
from lm.errors import Damaged, UserError
from lm.ideas.chosen import NO_IDEAS, Choice, Ideas
from lm.ideas.examine import ModelFacts
from lm.keys import Kind, within
from lm.plugins.catalog import Definition
from lm.schema import INHERITED_KEYS, Config, Settings, keys_of, overridden, settings_of
from lm.source import PACKAGE, digest
from lm.storage.folder import RunFolder
from lm.storage.identity import acting_callbacks
from lm.storage.model_folder import find_model, keep_copies
from lm.storage.records import ARM, FILE, ArmId, Failure, Manifest, Variant
from lm.storage.texts import history_of, inherited, keep_history
from lm.training.hardware import Hardware

# A CPU works best on what fits its caches, and a GPU on as much as it can get.
MICRO_BATCH_TOKENS = {"cpu": 4096, "mps": 8192, "cuda": 65536}


@dataclass(frozen=True)
class Origin:
    """How a job was asked for."""

    command: str = ""
    choices: dict[str, str] = field(default_factory=dict)  # the option that was chosen in each of Hydra's groups
    arm: ArmId = field(default_factory=ArmId)
    variant: Variant = field(default_factory=Variant)
    automatic: list[str] = field(default_factory=list)  # the keys whose values lm chose

    @property
    def arm_label(self) -> str:
        """The arm's label, in which a path is cut to its last name."""
        names = {axis: Path(level).name or level for axis, level in self.arm.items() if isinstance(level, str)}
        names.pop(ARM, None)
        if multiple := self.variant.budget_multiple:
            names["budget"] = f"{multiple:g}x"
        return self.arm.at(names).label


@dataclass(frozen=True)
class OwnCode:
    """The ideas, and any optimizer, schedule, callback or logger that the user has written."""

    ideas: Ideas = NO_IDEAS
    optimizer: Choice | None = None
    targets: dict[str, Definition] = field(default_factory=dict)  # by the key of each `_target_` that is the user's
    files: dict[Path, str] = field(default_factory=dict)  # the digest of each file that this code reads
    schedule: Choice | None = None

    @property
    def definitions(self) -> dict[str, Definition]:
        definitions = {f"ideas.{name}": choice.definition for name, choice in self.ideas.chosen.items()}
        if self.optimizer:
            definitions["optim"] = self.optimizer.definition
        if self.schedule:
            definitions[f"schedules.{self.schedule.definition.name}"] = self.schedule.definition
        return definitions | self.targets

    def acting(self, settings: Settings) -> dict[str, Definition]:
        """Return the definitions that can change the result, which leaves out loggers."""
        acting = acting_callbacks(settings)
        return {key: own for key, own in self.definitions.items() if key not in self.targets or within(key, *acting)}


@dataclass(frozen=True)
class Job:
    """All that it takes to carry out one run, in any process. The planner's stages fill in the fields in this order."""

    config: Config
    hardware: Hardware
    origin: Origin = field(default_factory=Origin)

    data_fingerprint: str = ""
    cache_key: str = ""  # of its tokens
    tokens_per_pass: int = 0

    own_code: OwnCode = field(default_factory=OwnCode)
    model_facts: ModelFacts = field(default_factory=lambda: ModelFacts(0, 0, 0))

    steps: int = 0
    compile: bool = False
    timing_key: str = ""  # equal for jobs whose steps are the same work

    code_hash: str = ""
    start_digest: str | None = None  # of the stored weights that it starts from
    id: str = ""
    folder: RunFolder = field(default_factory=lambda: RunFolder(Path()))

    @property
    def trial(self) -> bool:
        """Whether it tries a setting for a search, and so is scored on a part of the training text."""
        return self.origin.variant.role == "trial"

    @property
    def label(self) -> str:
        last = "(a trial)" if self.trial else f"seed={self.config.seed}"
        return f"{self.origin.arm_label} {last}".lstrip()

    @functools.cached_property
    def settings(self) -> Settings:
        return settings_of(self.config)

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprints of the code that can change the result, and of the files that it reads."""
        files = self.own_code.files
        fingerprints = {key: own.fingerprint for key, own in self.own_code.acting(self.settings).items()}
        for name in sorted({path.name for path in files}):
            fingerprints[FILE + name] = digest(sorted(files[path] for path in files if path.name == name))
        return fingerprints

    @property
    def passes(self) -> float:
        return self.tokens / self.tokens_per_pass

    @property
    def flops_per_token(self) -> int:
        """The FLOPs of training on one token. A sampled loss leaves out most of the head."""
        model = self.config.model
        facts = self.model_facts
        left_out = max(0, facts.vocab_size - (self.config.loss.sampled_tokens or facts.vocab_size))
        passes = 2 if self.config.train.lora else 3  # frozen weights need no gradient
        return passes * (facts.forward_flops - 2 * left_out * model.d_model * model.members)

    @property
    def tokens(self) -> int:
        return self.steps * self.config.tokens_per_step

    @property
    def flops(self) -> int:
        return self.tokens * self.flops_per_token

    @property
    def device(self) -> str:
        return self.hardware.device

    @property
    def micro_batch_size(self) -> int:
        train = self.config.train
        tokens = MICRO_BATCH_TOKENS[self.device] // (8 if train.lora else 1)  # Adapters are for large models.
        largest = train.micro_batch_size or max(1, tokens // self.config.model.context)
        return min(largest, train.batch_size // self.config.hardware.ranks)

    @property
    def micro_batches_per_step(self) -> int:
        return math.ceil(self.config.train.batch_size / self.config.hardware.ranks / self.micro_batch_size)

    @property
    def eval_every(self) -> int:
        return self.config.train.eval_every or min(math.ceil(self.steps / 4), 1000)


def earlier_model(config: Config) -> Path | str | None:
    """Return the stored model that a run continues from, which is its own or another run's."""
    for run in config.run.resume, config.run.extend:
        if run and (last := RunFolder(Path(run)).checkpoint("last")).exists():
            return last
    return config.train.init_from


def load_corpus(config: Config, fingerprint: str | None = None) -> Corpus:
    """A run that goes on from stored weights keeps their tokenizer, and a stored run keeps its tokens."""
    earlier = NO_HISTORY
    if continued := config.run.resume or config.run.extend:
        run = RunFolder(Path(continued))
        earlier = inherited(run)
        fingerprint = run.manifest().data_fingerprint if run.exists() else None
    elif config.train.init_from:
        earlier = history_of(config.train.init_from)
    tokenizer = find_model(source).tokenizer() if (source := earlier_model(config)) else None
    return prepare(config.data, config.tokenizer, tokenizer, fingerprint, earlier)


def planned_corpus(job: Job) -> Corpus:
    corpus = whole_corpus(job)
    return corpus.with_text_aside() if job.model_facts.mixes else corpus


def whole_corpus(job: Job) -> Corpus:
    """Return the tokens that the job was planned with, even if their files have been edited since."""
    corpus = find_prepared(job.cache_key, job.config.tokenizer.symbols) or load_corpus(job.config, job.data_fingerprint)
    return corpus.for_trials() if job.trial else corpus


def training_batches(config: Config, corpus: Corpus) -> TrainingBatches:
    train = config.train
    ignored = config.loss.ignore_symbols, corpus.own_roles(config.loss.ignore_roles)
    return TrainingBatches(corpus, config.model.context, train.batch_size, config.seed, *ignored, train.batch_order)


PACKAGES = {
    name: version(name) for name in ("torch", "lightning", "hydra-core", "omegaconf", "sentencepiece", "numpy", "wandb")
}


def record_start(job: Job, corpus: Corpus, step: int) -> None:
    """Write a new run's config and manifest, or note what a resume from `step` has changed."""
    hardware = {
        "device": job.device,
        "name": job.hardware.name,
        "devices": job.config.hardware.ranks,
        "threads": torch.get_num_threads(),
        "compiled": job.compile,
    }
    conditions: dict[str, Any] = {"code_hash": job.code_hash, "hardware": hardware, "precision": job.hardware.precision}
    folder = job.folder
    if (folder.path / "manifest.json").is_file():
        manifest = folder.manifest()
        before = (manifest.resumed_with or [asdict(manifest)])[-1]
        if any(before[key] != value for key, value in conditions.items()):
            manifest = replace(manifest, resumed_with=[*manifest.resumed_with, {"step": step, **conditions}])
            folder.write(manifest)
        _update_config(job, manifest, step)
        return
    keep_history(folder, corpus)
    _write_config(job)
    origin = job.origin
    variant = origin.variant
    start = earlier_model(job.config)
    folder.write(
        Manifest(
            id=job.id,
            created=datetime.now(UTC).isoformat(),
            command=origin.command,
            choices=origin.choices,
            arm=origin.arm.get(ARM),
            git_commit=_git_commit(),
            packages={"python": platform.python_version(), "lm": __version__, **PACKAGES},
            data_fingerprint=corpus.fingerprint,
            val_fingerprint=corpus.val_fingerprint,
            tokenizer_fingerprint=corpus.tokenizer.fingerprint,
            resumed_with=[],
            steps=job.steps,
            definitions=job.fingerprints,
            rung=variant.budget_multiple,
            variant=None if variant.role == "arm" else variant,
            automatic=origin.automatic,
            overlap=corpus.summary.overlap,
            left_out=corpus.summary.left_out,
            unknown_past=corpus.summary.unknown_past,
            start_digest=job.start_digest,
            start_revision=find_model(start).provenance.get("revision") if start else None,
            folder=str(folder.path.absolute()),
            **conditions,
        )
    )


def record_failure(job: Job, failure: Failure) -> None:
    """Record why the job ended, so that it counts against its arm until a later attempt succeeds."""
    folder = job.folder
    with suppress(UserError, OSError):  # Another process may be training it, or the disk may be full.
        if folder.status() not in ("finished", "diverged"):
            with folder.locked():
                if not folder.failure():
                    folder.write(failure)
                if not folder.exists():
                    record_start(job, planned_corpus(job), step=0)


def _write_config(job: Job) -> None:
    plugins = keep_copies(job.folder, job.own_code.definitions.values())
    job.folder.write_config(asdict(replace(job.config, plugins=plugins)))


def _update_config(job: Job, manifest: Manifest, step: int) -> None:
    """config.yaml shows how the run is carried out now, and the manifest keeps the earlier values."""
    try:
        stored = job.folder.config()
    except Damaged:  # The folder's name shows that it is this job's.
        _write_config(job)
        return
    before = settings_of(stored)
    if changed := {
        key: now for key in keys_of(Kind.SPEED | Kind.RECORDING) if (now := job.settings[key]) != before[key]
    }:
        notes = [{"step": step, "key": key, "was": before[key]} for key in changed]
        job.folder.write(replace(manifest, changed_settings=manifest.changed_settings + notes))
        job.folder.write_config(overridden(stored, changed))


def provenance(job: Job, corpus: Corpus) -> dict[str, object]:
    """Describe where a model came from. A model folder gets shared, so this has no paths or commands."""
    manifest = job.folder.manifest()
    speakers = corpus.speakers(job.config.loss.ignore_roles)
    return {
        "run": job.id,
        "created": manifest.created,
        "lm_version": manifest.packages["lm"],
        "git_commit": manifest.git_commit,
        "data_fingerprint": job.data_fingerprint,
        "fine_tuned": bool(job.config.train.init_from),
        "optimizer": job.config.optim.name,
        "seed": job.config.seed,
        "batch_order": job.config.train.batch_order,
        "files_read": sorted(job.own_code.files.values()),
        "settings": {key: job.settings[key] for key in INHERITED_KEYS},
        "roles": speakers.present,
        "roles_ranked": speakers.is_ranked,
        "masked_roles": speakers.masked,
    }


def _git_commit() -> str | None:
    """Return the commit of lm's own checkout, if it runs from one."""
    with suppress(OSError):
        command = "git", f"--git-dir={PACKAGE.parent / '.git'}", "rev-parse", "--verify", "HEAD"
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    return None
