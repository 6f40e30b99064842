"""A job to count and not to run, which reads the text only where the config alone does not say enough."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lm.config.schema import Config
from lm.ideas.catalog import Catalog
from lm.ideas.checks import examine
from lm.launch.own_code import find_own_code
from lm.runs.folder import RunFolder
from lm.training.budget import total_steps
from lm.training.capacity import require_room
from lm.training.hardware import resolve_hardware
from lm.training.job import Job, Origin, load_corpus, training_batches


def sketch_job(config: Config) -> tuple[Job, int]:
    """The job, and the size of its vocabulary."""
    config, vocab_size, tokens_per_pass = replace(config, callbacks={}, loggers={}), config.tokenizer.vocab_size, 0
    if config.train.epochs or config.train.init_from or config.tokenizer.path or config.tokenizer.type == "char":
        corpus = load_corpus(config)
        vocab_size, tokens_per_pass = corpus.tokenizer.vocab_size, training_batches(config, corpus).tokens_per_pass
    own = find_own_code(config, Catalog(config.plugins))
    hardware, folder = resolve_hardware(config.hardware), RunFolder(Path())
    if own.ideas:  # they need real weights to edit
        require_room(config, hardware, vocab_size)
    findings = examine(config.model, vocab_size, 0, own.ideas)
    steps = total_steps(config, findings, tokens_per_pass)
    unknown: dict[str, Any] = {"data_fingerprint": "", "code_hash": "", "fingerprints": {}, "id": "", "timing_key": ""}
    return Job(
        config, Origin(), hardware, own, findings, False, steps, tokens_per_pass, folder=folder, **unknown
    ), vocab_size
