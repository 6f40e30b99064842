"""A job to count and not to run, which reads the text only where the config alone does not say enough."""

from dataclasses import replace

from lm.ideas.checks.examine import examine
from lm.launch.planning.budget import total_steps
from lm.launch.planning.own_code import find_own_code
from lm.plugins.catalog import Catalog
from lm.schema import Config
from lm.training.job import Job, load_corpus, training_batches
from lm.training.machine.hardware import require_room, resolve_hardware


def sketch_job(config: Config) -> tuple[Job, int]:
    """The job, and the size of its vocabulary."""
    job = Job(replace(config, callbacks={}, loggers={}), resolve_hardware(config.hardware))
    vocab_size = config.tokenizer.vocab_size
    if config.train.epochs or config.train.init_from or config.tokenizer.path or config.tokenizer.type == "char":
        corpus = load_corpus(config)
        vocab_size = corpus.tokenizer.vocab_size
        job = replace(job, tokens_per_pass=training_batches(config, corpus).tokens_per_pass)
    own = find_own_code(job.config, Catalog(config.plugins))
    if own.ideas:  # they need real weights to edit
        require_room(config, job.hardware, vocab_size)
    job = replace(job, own_code=own, model_facts=examine(config.model, vocab_size, 0, own.ideas))
    return replace(job, steps=total_steps(job)), vocab_size
