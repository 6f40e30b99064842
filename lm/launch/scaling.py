"""The rules for a fair proxy run. It keeps the real run's passes, text per parameter, and share of warm-up."""

import functools
import math
from dataclasses import dataclass, replace

from lm.data.corpus import Corpus
from lm.ideas.examine import examine
from lm.launch.planning.plan import Plan
from lm.schema import Settings, overridden
from lm.storage.records import ArmId
from lm.training.job import Job

SCALES = [sixteenths / 16 for sixteenths in range(1, 13)]  # of the width
FEWEST_LAYERS = 2
SHORTEST_CONTEXT = 16
FEWEST_SAMPLED_TOKENS = 64
PIECES_PER_LETTER = 1.5  # the least vocabulary has this many, so that it still joins some
AT_THE_END = 10**9  # as train.eval_every

# A proxy that is beyond any of these is no longer the same kind of run.
LEAST_WIDTH = 32
LEAST_HEAD_SIZE = 8
FEWEST_STEPS = 50
MOST_DECAY_PER_STEP = 0.2


@dataclass(frozen=True)
class Proxy:
    """Every arm of a sweep at one smaller scale. The figures are the baseline's."""

    scale: float
    overrides: dict[ArmId, Settings]
    parameters: int
    tokens: float
    flops_per_token: int


def fair_proxies(real: Plan) -> list[Proxy]:
    """Return the proxies that are the same kind of run as the real ones, the smallest first."""
    return [proxy for scale in SCALES if (proxy := _proxy(real, scale))]


def _proxy(real: Plan, scale: float) -> Proxy | None:
    jobs = real.arms
    corpora = [real.planner.corpus(job.config) for job in jobs]
    # A feed-forward width that lm rounds up could catch up with one that is given, so then all are given.
    if any(job.config.model.d_ff for job in jobs):
        jobs = [replace(job, config=overridden(job.config, {"model.d_ff": job.config.model.ff_width})) for job in jobs]
    shapes = [_smaller_model(job, corpus, scale) for job, corpus in zip(jobs, corpora, strict=True)]
    configs = [overridden(job.config, shape) for job, shape in zip(jobs, shapes, strict=True)]
    if any(config.model.d_model < LEAST_WIDTH or config.model.head_size < LEAST_HEAD_SIZE for config in configs):
        return None
    if len(set(map(repr, configs))) < len({repr(job.config) for job in jobs}):  # two arms have become one
        return None

    tokenizer = corpora[0].tokenizer
    vocab_size = shapes[0].get("tokenizer.vocab_size", tokenizer.vocab_size)
    facts = examine(configs[0].model, vocab_size, tokenizer.eod_id, jobs[0].own_code.ideas)
    share = facts.parameters / jobs[0].model_facts.parameters
    overrides = {}
    for job, corpus, shape, config in zip(jobs, corpora, shapes, configs, strict=True):
        steps = share * job.tokens / config.tokens_per_step
        length = steps / job.steps
        optim = _shorter_optim(job, config.model.d_model / job.config.model.d_model, length)
        if steps < FEWEST_STEPS or optim["optim.lr"] * optim["optim.weight_decay"] > MOST_DECAY_PER_STEP:
            return None
        needs_curve = real.sweep.question.metric == "best" or config.callbacks
        overrides[job.origin.arm] = {
            **shape,
            **optim,
            "data.thin_to": max(1, round(share * len(corpus.train))),
            "train.epochs": config.train.epochs or float(f"{job.passes:.4g}"),
            "train.eval_every": math.ceil(length * job.eval_every) if needs_curve else AT_THE_END,
        }
    return Proxy(scale, overrides, facts.parameters, share * jobs[0].tokens, 3 * facts.forward_flops)


def _smaller_model(job: Job, corpus: Corpus, scale: float) -> Settings:
    """Every part of the model keeps its share of the parameters, as far as it can."""
    config = job.config
    model = config.model
    layers = _scaled(model.n_layers, scale, least=FEWEST_LAYERS)
    overrides: Settings = {}
    vocabulary = 1.0  # the share of it that is left
    if not config.tokenizer.path and config.tokenizer.type != "char":
        least = round(PIECES_PER_LETTER * (_letters(corpus) + len(config.tokenizer.symbols)))
        vocab_size = _scaled(corpus.tokenizer.vocab_size, scale * (layers / model.n_layers), least=least)
        vocabulary = vocab_size / corpus.tokenizer.vocab_size
        if vocabulary < 1:
            overrides["tokenizer.vocab_size"] = vocab_size
    sampled = config.loss.sampled_tokens
    return overrides | {
        "model.n_layers": layers,
        "model.d_model": model.n_heads * _scaled(model.d_model // model.n_heads, scale, multiple=2),
        "model.head_dim": model.head_dim and _scaled(model.head_dim, scale, multiple=2),
        "model.d_ff": model.d_ff and _scaled(model.d_ff, scale, multiple=2),
        "model.d_ple": _scaled(model.d_ple, scale**2 / vocabulary),
        "model.context": _scaled(model.context, scale, least=SHORTEST_CONTEXT),
        "model.memory": model.memory and _scaled(model.memory, scale, least=SHORTEST_CONTEXT),
        "loss.sampled_tokens": sampled and _scaled(sampled, vocabulary, least=FEWEST_SAMPLED_TOKENS),
    }


def _shorter_optim(job: Job, width: float, length: float) -> Settings:
    """Muon's updates do not grow with the width, and AdamW's do. The weights forget as much of the run as before."""
    optim = job.config.optim
    speed = width**-0.5 if optim.name == "adamw" else 1
    return {
        "optim.lr": float(f"{optim.lr * speed:.3g}") if speed != 1 else optim.lr,
        "optim.weight_decay": float(f"{optim.weight_decay / length / speed:.3g}"),
        "optim.warmup": optim.warmup and _scaled(optim.warmup, length),
    }


@functools.cache
def _letters(corpus: Corpus) -> int:
    """Count the tokens that a vocabulary of any size needs: bytes, single characters and speakers."""
    tokenizer = corpus.tokenizer
    return sum(len(tokenizer.token_bytes(id).decode(errors="replace")) <= 1 for id in range(tokenizer.vocab_size))


def _scaled(value: int, scale: float, *, multiple: int = 1, least: int = 1) -> int:
    return min(value, max(least, multiple, multiple * round(value * scale / multiple)))
