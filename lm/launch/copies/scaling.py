"""The rules for a fair small copy of a run. It keeps the passes, the text per parameter, and the share of warm-up."""

import functools
import math
from dataclasses import dataclass, replace

from lm.config.sweep import RunSpec
from lm.data.corpus import Corpus
from lm.ideas.checks.examine import ModelFacts, examine
from lm.launch.planning.plan import Plan
from lm.model.config import ModelConfig
from lm.schema import Config, OptimConfig
from lm.storage.arm_id import ArmId
from lm.training.job import Job

SCALES = [sixteenths / 16 for sixteenths in range(1, 13)]  # of the width
FEWEST_LAYERS = 2
SHORTEST_CONTEXT = 16
FEWEST_SAMPLED_TOKENS = 64
PIECES_PER_LETTER = 1.5  # the least vocabulary has this many, so that it still joins some
AT_THE_END = 10**9  # as train.eval_every

# A copy that is beyond any of these is no longer the same kind of run.
LEAST_WIDTH = 32
LEAST_HEAD_SIZE = 8
FEWEST_STEPS = 50
MOST_DECAY_PER_STEP = 0.2


@dataclass(frozen=True)
class Copy:
    """Every arm of a sweep at one scale."""

    scale: float
    configs: dict[ArmId, Config]
    facts: ModelFacts  # of the baseline
    tokens: float  # that the baseline trains on

    @property
    def flops(self) -> float:
        return 3 * self.tokens * self.facts.forward_flops


def fair_copies(real: Plan) -> list[Copy]:
    """The smallest first."""
    specs = {spec.arm: spec for spec in real.specs}
    by_best = real.sweep.question.metric == "best"
    jobs = real.arms
    if any(job.config.model.d_ff for job in jobs):  # a width that lm rounds up could catch up with one that is given
        jobs = list(map(_with_ff_width, jobs))
    arms = [_RealArm(specs[job.origin.arm], job, real.planner.corpus(job.config), by_best) for job in jobs]
    return [copy for scale in SCALES if (copy := _copy(arms, scale))]


@dataclass(frozen=True)
class _RealArm:
    spec: RunSpec
    job: Job
    corpus: Corpus
    judged_by_best: bool

    def shrunk(self, scale: float) -> Config:
        """Every part of the model keeps its share of the parameters, as far as it can."""
        config = self.job.config
        vocab_size = self.vocab_size(scale)
        vocabulary = vocab_size / self.corpus.tokenizer.vocab_size
        sampled = config.loss.sampled_tokens
        return replace(
            config,
            model=scaled_model(config.model, scale, vocabulary),
            tokenizer=replace(config.tokenizer, vocab_size=vocab_size) if vocabulary < 1 else config.tokenizer,
            loss=replace(
                config.loss, sampled_tokens=sampled and _scaled(sampled, vocabulary, least=FEWEST_SAMPLED_TOKENS)
            ),
        )

    def vocab_size(self, scale: float) -> int:
        wanted = self.job.config.tokenizer
        tokenizer = self.corpus.tokenizer
        if wanted.path or wanted.type == "char":
            return tokenizer.vocab_size
        model = self.job.config.model
        depth = _scaled_depth(model, scale) / model.n_layers
        letters = _letters(self.corpus) + len(wanted.symbols)
        return _scaled(tokenizer.vocab_size, scale * depth, least=round(PIECES_PER_LETTER * letters))

    def on_less_text(self, shrunk: Config, share: float) -> Config:
        real = self.job.config
        steps = self.steps(shrunk, share)
        length = steps / self.job.steps
        needs_curve = self.judged_by_best or real.callbacks
        every = math.ceil(length * self.job.eval_every) if needs_curve else AT_THE_END
        return replace(
            shrunk,
            data=replace(shrunk.data, thin_to=max(1, round(share * len(self.corpus.train)))),
            optim=_scaled_optim(real.optim, shrunk.model.d_model / real.model.d_model, length),
            train=replace(shrunk.train, eval_every=every),
        ).with_budget(epochs=real.train.epochs or float(f"{self.job.passes:.4g}"))

    def steps(self, shrunk: Config, share: float) -> float:
        return share * self.job.tokens / shrunk.tokens_per_step


def _copy(arms: list[_RealArm], scale: float) -> Copy | None:
    """None where it would not be fair."""
    shapes = [arm.shrunk(scale) for arm in arms]
    if any(shape.model.d_model < LEAST_WIDTH or shape.model.head_size < LEAST_HEAD_SIZE for shape in shapes):
        return None
    if len(set(map(repr, shapes))) < len({repr(arm.job.config) for arm in arms}):  # two arms have become one
        return None
    baseline = arms[0].job
    eod_id = arms[0].corpus.tokenizer.eod_id
    facts = examine(shapes[0].model, arms[0].vocab_size(scale), eod_id, baseline.own_code.ideas)
    share = facts.parameters / baseline.model_facts.parameters
    configs = {}
    for arm, shape in zip(arms, shapes, strict=True):
        config = arm.on_less_text(shape, share)
        if arm.steps(shape, share) < FEWEST_STEPS or config.optim.lr * config.optim.weight_decay > MOST_DECAY_PER_STEP:
            return None
        configs[arm.spec.arm] = config
    return Copy(scale, configs, facts, share * baseline.tokens)


def _with_ff_width(job: Job) -> Job:
    model = job.config.model
    return replace(job, config=replace(job.config, model=replace(model, d_ff=model.ff_width)))


@functools.cache
def _letters(corpus: Corpus) -> int:
    """The tokens that a vocabulary of any size needs: bytes, single characters and speakers."""
    tokenizer = corpus.tokenizer
    return sum(len(tokenizer.token_bytes(id).decode(errors="replace")) <= 1 for id in range(tokenizer.vocab_size))


def _scaled_depth(model: ModelConfig, scale: float) -> int:
    return _scaled(model.n_layers, scale, least=FEWEST_LAYERS)


def scaled_model(model: ModelConfig, scale: float, vocabulary: float) -> ModelConfig:
    """`vocabulary` is the share of that which is left."""
    return replace(
        model,
        n_layers=_scaled_depth(model, scale),
        d_model=model.n_heads * _scaled(model.d_model // model.n_heads, scale, multiple=2),
        head_dim=model.head_dim and _scaled(model.head_dim, scale, multiple=2),
        d_ff=model.d_ff and _scaled(model.d_ff, scale, multiple=2),
        d_ple=_scaled(model.d_ple, scale**2 / vocabulary),
        context=_scaled(model.context, scale, least=SHORTEST_CONTEXT),
        memory=model.memory and _scaled(model.memory, scale, least=SHORTEST_CONTEXT),
    )


def _scaled_optim(optim: OptimConfig, width: float, length: float) -> OptimConfig:
    """Muon's updates do not grow with the width, and AdamW's do. The weights forget as much of the run as before."""
    speed = width**-0.5 if optim.name == "adamw" else 1
    return replace(
        optim,
        lr=float(f"{optim.lr * speed:.3g}") if speed != 1 else optim.lr,
        weight_decay=float(f"{optim.weight_decay / length / speed:.3g}"),
        warmup=optim.warmup and _scaled(optim.warmup, length),
    )


def _scaled(value: int, scale: float, *, multiple: int = 1, least: int = 1) -> int:
    return min(value, max(least, multiple, multiple * round(value * scale / multiple)))
