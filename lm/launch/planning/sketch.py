"""A job to count and not to run, which reads the text only where the config alone does not say enough."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lm.ideas.checks.examine import examine
from lm.launch.planning.budget import total_steps
from lm.launch.planning.own_code import find_own_code
from lm.plugins.catalog import Catalog
from lm.runs.folder import RunFolder
from lm.schema import Config
from lm.training.job import Job, Origin, load_corpus, training_batches
from lm.training.machine.hardware import require_room, resolve_hardware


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
    model_facts = examine(config.model, vocab_size, 0, own.ideas)
    steps = total_steps(config, model_facts, tokens_per_pass)
    unknown: dict[str, Any] = {"data_fingerprint": "", "code_hash": "", "fingerprints": {}, "id": "", "timing_key": ""}
    return Job(
        config, Origin(), hardware, own, model_facts, False, steps, tokens_per_pass, folder=folder, **unknown
    ), vocab_size
