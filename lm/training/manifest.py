"""Recording where a run came from."""

import functools
import platform
import subprocess
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.metadata import version

import torch

from lm import __version__
from lm.data.corpus import Corpus
from lm.keys import Kind
from lm.schema import INHERITED_KEYS, keys_of, settings_of
from lm.source import PACKAGE
from lm.storage.arm_id import ARM
from lm.storage.own_code import keep_copies
from lm.storage.records import Damaged, Manifest
from lm.storage.texts import keep_history
from lm.training.job import Job

PACKAGES = "torch", "lightning", "hydra-core", "omegaconf", "sentencepiece", "numpy", "wandb"


def record_start(job: Job, corpus: Corpus, step: int) -> None:
    """Write a new run's config and manifest, or note what a resume from `step` has changed."""
    hardware = {
        "device": job.hardware.device,
        "name": job.hardware.name,
        "devices": job.config.hardware.ranks,
        "threads": torch.get_num_threads(),
        "compiled": job.compile,
    }
    conditions = {"code_hash": job.code_hash, "hardware": hardware, "precision": job.hardware.precision}
    if (job.folder.path / "manifest.json").is_file():
        manifest = _update_config(job, step)
        before = (manifest.resumed_with or [asdict(manifest)])[-1]
        if any(before[key] != value for key, value in conditions.items()):
            job.folder.write(replace(manifest, resumed_with=[*manifest.resumed_with, {"step": step, **conditions}]))
        return
    keep_history(job.folder, corpus)
    _write_config(job)
    variant = job.origin.variant
    job.folder.write(
        Manifest(
            id=job.id,
            created=datetime.now(UTC).isoformat(),
            command=job.origin.command,
            choices=job.origin.choices,
            arm=job.origin.arm.get(ARM),
            code_hash=job.code_hash,
            git_commit=_git_commit(),
            packages={"python": platform.python_version(), "lm": __version__, **_package_versions()},
            hardware=hardware,
            precision=job.hardware.precision,
            data_fingerprint=corpus.fingerprint,
            val_fingerprint=corpus.val_fingerprint,
            tokenizer_fingerprint=corpus.tokenizer.fingerprint,
            resumed_with=[],
            steps=job.steps,
            definitions=job.fingerprints,
            rung=variant.budget_multiple,
            variant=None if variant.role == "arm" else variant,
            automatic=job.origin.automatic,
            overlap=corpus.summary.overlap,
            left_out=corpus.summary.left_out,
            unknown_past=corpus.summary.unknown_past,
            start_digest=job.start_digest,
            folder=str(job.folder.path.absolute()),
        )
    )


def _write_config(job: Job) -> None:
    plugins = keep_copies(job.folder, job.own_code.definitions.values())
    job.folder.write_config(asdict(replace(job.config, plugins=plugins)))


def _update_config(job: Job, step: int) -> Manifest:
    """config.yaml shows how the run is carried out now, and the manifest what it was before."""
    folder = job.folder
    manifest = job.folder.manifest()
    try:
        stored = folder.config()
    except Damaged:  # the folder's name shows that it is this job's
        _write_config(job)
        return manifest
    before = settings_of(stored)
    now = job.settings
    changed = [key for key in keys_of(Kind.SPEED | Kind.RECORDING) if now[key] != before[key]]
    if changed:
        notes = [{"step": step, "key": key, "was": before[key]} for key in changed]
        folder.write(manifest := replace(manifest, changed_settings=manifest.changed_settings + notes))
        for key in changed:
            section, name = key.split(".")
            stored.setdefault(section, {})[name] = now[key]
        folder.write_config(stored)
    return manifest


def provenance(job: Job, corpus: Corpus) -> dict[str, object]:
    """No paths or commands: a model folder gets passed on, and they would name the user's files."""
    manifest = job.folder.manifest()
    cast = corpus.cast(job.config.loss.ignore_roles)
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
        "roles": cast.present,
        "roles_ranked": cast.is_ranked,
        "masked_roles": cast.masked,
    }


@functools.cache
def _package_versions() -> dict[str, str]:
    return {name: version(name) for name in PACKAGES}


def _git_commit() -> str | None:
    """Of lm's own checkout, where it runs from one."""
    if not (PACKAGE.parent / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(PACKAGE), "rev-parse", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
