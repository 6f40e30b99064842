"""The rules for a fair proxy run. It keeps the real run's passes, its text per parameter, and its share of warm-up.

Where the text is repeated it also keeps the steps, by making each one smaller. With fewer steps it would memorize less
than the real run does, and a change that overfits would look harmless. For one pass, small steps only add noise.
"""

import functools
import math
from dataclasses import dataclass, replace

from lm.data.corpus import Corpus
from lm.ideas.examine import examine
from lm.launch.planning.plan import Plan
from lm.reporting.forecast import ONE_PASS
from lm.schema import Config, OptimConfig, Settings, overridden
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
    steps: int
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

    tokenizer = corpora[0].tokenizer
    vocab_size = shapes[0].get("tokenizer.vocab_size", tokenizer.vocab_size)
    facts = examine(configs[0].model, vocab_size, tokenizer.eod_id, jobs[0].own_code.ideas)
    share = facts.parameters / jobs[0].model_facts.parameters
    is_repeated = any(job.passes > ONE_PASS for job in jobs)
    # A smaller step reads that share of the real step's tokens. The context makes up for the rounding of the batch.
    real_batch = jobs[0].config.train.batch_size
    batch_scale = _scaled(real_batch, share / scale) / real_batch
    overrides = {}
    for job, corpus, settings in zip(jobs, corpora, shapes, strict=True):
        config = job.config
        optim = config.optim
        if is_repeated:
            settings |= _smaller_step(config, batch_scale, share / batch_scale)
            settings |= _narrower_optim(optim, config.model.d_model / settings["model.d_model"])
        length = share * config.tokens_per_step / overridden(config, settings).tokens_per_step  # its share of the steps
        # In fewer steps, the weights need a stronger decay to forget as much of the run as before.
        decay = settings.setdefault("optim.weight_decay", float(f"{optim.weight_decay / length:.3g}"))
        if length * job.steps < FEWEST_STEPS or optim.lr * decay > MOST_DECAY_PER_STEP:
            return None
        settings["optim.warmup"] = optim.warmup and _scaled(optim.warmup, length)
        settings["data.thin_to"] = max(1, round(share * len(corpus.train)))
        settings["train.epochs"] = config.train.epochs or float(f"{job.passes:.4g}")
        if real.sweep.question.metric != "best" and not config.callbacks:
            settings["train.eval_every"] = AT_THE_END
        overrides[job.origin.arm] = settings
    scaled = {repr(overridden(job.config, overrides[job.origin.arm])) for job in jobs}
    if len(scaled) < len({repr(job.config) for job in jobs}):  # two arms have become one
        return None
    tokens = share * jobs[0].tokens
    steps = math.ceil(tokens / overridden(jobs[0].config, shapes[0]).tokens_per_step)
    return Proxy(scale, overrides, facts.parameters, tokens, steps, 3 * facts.forward_flops)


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
        **_smaller_step(config, 1, scale),
        "model.n_layers": layers,
        "model.d_model": model.n_heads * _scaled(model.d_model // model.n_heads, scale, multiple=2),
        "model.head_dim": model.head_dim and _scaled(model.head_dim, scale, multiple=2),
        "model.d_ff": model.d_ff and _scaled(model.d_ff, scale, multiple=2),
        "model.d_ple": _scaled(model.d_ple, scale**2 / vocabulary),
        "loss.sampled_tokens": sampled and _scaled(sampled, vocabulary, least=FEWEST_SAMPLED_TOKENS),
    }


def _smaller_step(config: Config, batch_scale: float, context_scale: float) -> Settings:
    memory = config.model.memory
    return {
        "train.batch_size": _scaled(config.train.batch_size, batch_scale),
        "model.context": _scaled(config.model.context, context_scale, least=SHORTEST_CONTEXT),
        "model.memory": memory and _scaled(memory, context_scale, least=SHORTEST_CONTEXT),
    }


def _narrower_optim(optim: OptimConfig, times_narrower: float) -> Settings:
    """A model half as wide gets twice AdamW's learning rate, and half the weight decay, so that their product stays.

    Muon's learning rate stays. So does all of a plug-in's optimizer, of which lm knows nothing.
    """
    if optim.name not in ("muon", "adamw"):
        return {}
    key = "adamw_lr_ratio" if optim.name == "muon" else "lr"
    return {
        f"optim.{key}": float(f"{getattr(optim, key) * times_narrower:.3g}"),
        "optim.weight_decay": float(f"{optim.weight_decay / times_narrower:.3g}"),
    }


@functools.cache
def _letters(corpus: Corpus) -> int:
    """Count the tokens that a vocabulary of any size needs: bytes, single characters and speakers."""
    tokenizer = corpus.tokenizer
    return sum(len(tokenizer.token_bytes(id).decode(errors="replace")) <= 1 for id in range(tokenizer.vocab_size))


def _scaled(value: int, scale: float, *, multiple: int = 1, least: int = 1) -> int:
    return min(value, max(least, multiple, multiple * round(value * scale / multiple)))
