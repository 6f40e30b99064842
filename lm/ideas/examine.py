"""Checking ideas before they train. A faulty one would waste a day, or look like a discovery."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from lm.errors import UserError
from lm.ideas import faults
from lm.ideas.chosen import Ideas
from lm.ideas.probe import Probe, affordable_length, forward_flops
from lm.model.config import ModelConfig
from lm.model.init import forward_flops_per_token, fresh_model, parameter_count, weightless_model
from lm.model.layers import Attention, Block, FeedForward
from lm.model.transformer import Transformer
from lm.plugins.loading import PluginError, blaming, files_read, loaded, require_unpatched

NARROW_VOCABULARY = 256
CHECKS = faults.unusable_output, faults.unusable_votes, faults.too_few_positions
# These faults lie in an idea's code, whatever the model. lm's own ideas are searched for them by its tests.
CHECKS_OF_CODE = (
    faults.unusable_hook,
    faults.leak,
    faults.remembers_validation,
    faults.mixes_rows,
    faults.stray_parameter,
)
SIGNATURE_HINT = (
    "Check that each part that it replaces takes (x, context) or x alone, and returns one tensor of the same shape."
)


@dataclass(frozen=True)
class ModelFacts:
    """What planning and training need to know of a model."""

    parameters: int
    forward_flops: int  # per token
    vocab_size: int
    cacheable: bool = True
    draws: bool = False  # an idea draws random numbers in training
    keeps_state: bool = False  # an idea changes its buffers in training
    mixes: bool = False  # an idea adds an expert, so some text is set aside to fit the gate
    plain_loss: bool = True  # no idea changes the head, the logits or the loss
    gpu_fault: str | None = None  # a warning on a CPU, and an error elsewhere
    warnings: list[str] = field(default_factory=list)


_checked: dict[object, ModelFacts] = {}  # by the ideas' code, their options and the model's shape


def examine(config: ModelConfig, vocab_size: int, eod_id: int, ideas: Ideas) -> ModelFacts:
    """Count the model, and refuse a faulty idea by name."""
    if ideas.only_mix:
        model = ideas.applied_to(weightless_model(config, vocab_size))
        counts = parameter_count(model), forward_flops_per_token(model), vocab_size
        return ModelFacts(*counts, mixes=bool(ideas), plain_loss=model.head_matrix is not None)
    member = replace(config, members=1)
    codes = tuple(choice.definition.code for choice in ideas.chosen.values())
    options = {name: choice.options for name, choice in ideas.chosen.items()}
    key = codes, repr([member, vocab_size, eod_id, options])
    if not (one := _checked.get(key)):
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            one = check(member, vocab_size, eod_id, ideas, tested=ideas.are_built_in)
        values = [value for own in options.values() for value in own.values()]
        # A data file may change, so an idea that reads one is checked each time.
        reads_files = any(loaded(code).read for code in codes) or files_read(codes, values, lambda: None)
        if not reads_files:
            _checked[key] = one
    return replace(one, parameters=config.members * one.parameters, forward_flops=config.members * one.forward_flops)


@dataclass
class _Checker:
    """Builds the model with any subset of its ideas, in order to name the one at fault."""

    config: ModelConfig
    vocab_size: int
    eod_id: int
    ideas: Ideas
    length: int | None = None  # of its rows, or else what is affordable

    def __post_init__(self) -> None:
        self.names = sorted(self.ideas.chosen)

    def probe(self, names: Sequence[str], text: int = 0) -> Probe:
        model = fresh_model(self.config, self.vocab_size, self.eod_id, seed=self.ideas.seed)
        try:
            self.ideas.only(names).applied_to(model)
        except PluginError as error:
            if earlier := isinstance(error.__cause__, AttributeError) and list(model.additions.ideas)[:-1]:
                hint = f"If {' or '.join(earlier)} has replaced that part, turn one of the two off."
                raise PluginError(f"{error}\n{hint}") from None
            raise
        require_unpatched()
        probe = Probe(model, self.length)
        probe.read_text(text)
        return probe

    def forgets_its_text(self, probe: Probe) -> str | None:
        """Find state from `read_text` that is not saved: a model that read another text differs after loading."""
        if not probe.model.readers():
            return None
        before = faults.behaviour(probe)
        names = list(probe.model.additions.ideas)
        unread = self.ideas.only(names).applied_to(fresh_model(self.config, self.vocab_size, self.eod_id, seed=0))
        loaded = self.probe(names, text=1)
        with suppress(RuntimeError):  # the shapes differ
            unread.load_state_dict(probe.model.state_dict())
            loaded.model.load_state_dict(probe.model.state_dict())
            if not faults.behaves_otherwise(before, loaded):
                return None
        return (
            "keeps what it makes of the text where it would not be saved. In read_text, only fill a parameter or a "
            "buffer (register_buffer) that the idea has made before."
        )

    @functools.cached_property
    def whole(self) -> Probe:
        return self.probe(self.names)

    @functools.cached_property
    def long(self) -> "_Checker | None":
        """If the probe is shorter than the context, a narrow model on all of it: an idea may act only far back."""
        if self.whole.length == self.config.context:
            return None
        kv_heads = 1 if self.config.kv_heads < self.config.n_heads else None
        narrow = replace(self.config, d_model=16, n_heads=2, n_kv_heads=kv_heads, head_dim=None, d_ff=None)
        if narrow.published:  # its ideas touch no part of the network, so any will do
            narrow = replace(narrow, arch="llama", published=None)
        checker = _Checker(narrow, min(self.vocab_size, NARROW_VOCABULARY), 0, self.ideas, length=self.config.context)
        with suppress(Exception):  # an idea may need its real width
            return None if faults.unusable_output(checker.whole) else checker
        return None

    def culprit(self, is_faulty: Callable[[Probe], object]) -> str:
        """Name the first idea after which the fault is there."""
        for end, name in enumerate(self.names[:-1], 1):
            if is_faulty(self.probe(self.names[:end])):
                return f"The idea {name}"
        return self.ideas.only(self.names[-1:]).title

    def refuse(self, find_fault: Callable[[Probe], str | None]) -> None:
        if fault := find_fault(self.whole):
            raise UserError(f"{self.culprit(find_fault)} {fault}")

    def is_idle(self, name: str, among: Sequence[str]) -> bool:
        try:
            with_it = self.whole if among == self.names else self.probe(among)
            return faults.are_alike(with_it, self.probe([other for other in among if other != name]))
        except Exception:  # the other ideas need this one
            return False


def check(config: ModelConfig, vocab_size: int, eod_id: int, ideas: Ideas, tested: bool = False) -> ModelFacts:
    """Run the checks. Of `tested` ideas, check only that they suit this model and each other."""
    real = _Checker(config, vocab_size, eod_id, ideas)
    checker = real
    if ideas.are_built_in:  # those suit any vocabulary
        length = affordable_length(config, vocab_size)
        checker = _Checker(config, min(vocab_size, NARROW_VOCABULARY), 0, ideas, length)
    with blaming(ideas.title, SIGNATURE_HINT):
        probe = checker.whole
        for find_fault in CHECKS if tested else (*CHECKS, *CHECKS_OF_CODE, checker.forgets_its_text):
            checker.refuse(find_fault)
        if (long := checker.long) and not tested:
            long.refuse(faults.leak)
        if faults.dead_parameter(probe) and (not long or faults.dead_parameter(long.whole)):
            checker.refuse(faults.dead_parameter)
        checkers = [checker, long] if long else [checker]
        for name in checker.names:
            if all(either.is_idle(name, checker.names) for either in checkers):
                raise UserError(_why_idle(checker, name))
        gpu_fault = None
        on_a_gpu = functools.partial(faults.wrong_device, points_of_the_run=3 if probe.varies else 1)
        if not ideas.are_built_in and (fault := on_a_gpu(checker.probe(checker.names))):
            gpu_fault = f"{checker.culprit(on_a_gpu)} {fault}"
        uncached = next((either for either in checkers if not faults.suits_the_cache(either.whole)), None)
        return ModelFacts(
            parameters=parameter_count(real.whole.model),
            forward_flops=forward_flops(real.whole),
            vocab_size=vocab_size,
            cacheable=not uncached,
            draws=probe.draws,
            keeps_state=any(done.kept_state for done in probe.through_a_run),
            mixes=bool(probe.model.hooks.mixer.voters),
            plain_loss=probe.model.train().head_matrix is not None and not probe.model.hooks.loss,
            gpu_fault=gpu_fault,
            warnings=[*_warnings(checker, uncached), *filter(None, [gpu_fault])],
        )


def _why_idle(checker: _Checker, name: str) -> str:
    end = checker.names.index(name) + 1
    if not checker.is_idle(name, checker.names[:end]):
        later = " or ".join(checker.names[end:])
        return f"The idea {name} changes nothing, since {later} replaces what it has made. Turn one of the two off."
    return (
        f"The idea {name} changes nothing: the weights, outputs and gradients are the same without it. Check that it "
        f"puts what it makes into the model, and that its options let it act. For a baseline, use ideas.{name}=false."
    )


def _warnings(checker: _Checker, uncached: _Checker | None) -> Iterator[str]:
    probe = checker.whole
    config = checker.config
    if probe.run(probe.ids(0)).drew:
        yield f"{checker.ideas.title} draws random numbers in validation too. Draw them only `if self.training`."
    elif uncached:
        yield (
            f"{uncached.culprit(lambda early: not faults.suits_the_cache(early))} gives other outputs with the cache "
            "than without, so this model generates without the cache, which is slower. The score is not affected. "
            "To work with the cache, use context.earlier(x, steps) and context.positions."
        )
    if config.doc_mask and faults.crosses_documents(probe):
        yield (
            f"{checker.culprit(faults.crosses_documents)} looks into earlier documents, in spite of model.doc_mask. "
            "context.earlier(x, steps) stops at the start of a document."
        )
    asked: dict[type, dict[str, object]] = {
        Attention: {
            "qk_norm": config.qk_norm,
            "attn_dropout": config.attention_dropout,
            "n_kv_heads": config.kv_heads != config.n_heads,
            "head_dim": config.head_size * config.n_heads != config.d_model,
            "rope_base": config.rope_base != ModelConfig.rope_base,
        },
        FeedForward: {"d_ff": config.d_ff, "activation": config.activation},
        Block: {"dropout": config.dropout},
    }
    for kind, settings in asked.items():
        keys = " and ".join(f"model.{name}" for name, value in settings.items() if value)
        inner_norms = config.arch == "gemma" and kind is not Block
        if (keys or inner_norms) and not config.published and _lacks(kind, probe):
            replaces = f"{checker.culprit(functools.partial(_lacks, kind))} replaces lm's {kind.__name__}"
            if keys:
                yield f"{replaces}, so it must apply {keys} itself, from model.config."
            if inner_norms:
                yield f"{replaces}, and loses the norms that gemma has there. Add them, or use model.arch=llama."


def _lacks(kind: type, probe: Probe) -> bool:
    return not any(isinstance(module, kind) for module in probe.model.modules())


def flops_by_idea(config: ModelConfig, vocab_size: int, ideas: Ideas) -> dict[str, int]:
    """Return the forward FLOPs per token that each idea adds to those before it."""
    checker = _Checker(replace(config, members=1), vocab_size, 0, ideas)
    flops = functools.cache(lambda count: config.members * forward_flops(checker.probe(checker.names[:count])))
    return {name: flops(index + 1) - flops(index) for index, name in enumerate(checker.names)}


def require_no_leak(model: Transformer, ideas: Ideas) -> None:
    """Check for leaks again, since training can open a gate that no check beforehand could find."""
    if not ideas.only_mix and (fault := faults.leak_now(Probe(model)) or faults.remembers_validation(Probe(model))):
        raise UserError(f"After training, this run gets no score. {ideas.title} {fault}")


def suits_the_cache(model: Transformer) -> bool:
    return faults.suits_the_cache(Probe(model))
