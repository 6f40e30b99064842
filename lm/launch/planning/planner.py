"""Making a run's spec into a job, by finding its hardware, text, code, steps and folder. Nothing is written."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from lm.config.auto import budget_in_tokens
from lm.config.sweep import RunSpec
from lm.console import note_once, warn_once
from lm.data.corpus import Corpus
from lm.data.summary import require_lossless
from lm.errors import UserError
from lm.files import file_digest
from lm.ideas.chosen import Choice, Ideas
from lm.ideas.examine import examine
from lm.ideas.probe import Probe
from lm.keys import Kind
from lm.launch.planning.starts import check_resume, run_behind, starting_weights
from lm.model.init import fresh_model
from lm.ops.devices import can_compile
from lm.plugins.catalog import Catalog
from lm.plugins.loading import files_read, require_unpatched
from lm.schema import BUDGET_KEYS, Config, is_of, keys_of, overridden
from lm.storage.folder import TRIALS_FOLDER, RunFolder, folder_name, folders_by_id
from lm.storage.identity import code_hash, run_id
from lm.storage.model_folder import find_model
from lm.storage.sweep_record import Timing
from lm.training.hardware import assumed_hardware, require_room, resolve_hardware, should_compile
from lm.training.job import Job, Origin, OwnCode, earlier_model, load_corpus, training_batches
from lm.training.optimizers import check_optimizer, check_schedule
from lm.training.starting_model import starting_model

SAME_STEP = "seed", "optim.lr", "optim.warmup", "train.eval_every", *BUDGET_KEYS  # These do not change a step's time.
Value = TypeVar("Value")
PROBE_TOKENS = 8
MOST_ACTIVATIONS = 2.5e7  # This is context times layers times width. Each takes about 50 bytes.
FEW_PASSES = 4
WARMUP_SHARE = 0.25


class Planner:
    """A planner makes jobs. It does each slow thing once, however many jobs share it."""

    def __init__(self, command: str = "", elsewhere: bool = False) -> None:
        require_unpatched()
        self.command = command
        self.elsewhere = elsewhere  # The jobs are for a machine that lm cannot inspect.
        self.timings: dict[str, Timing] = {}  # These are by timing key. Until it is timed, train.minutes is one step.
        self._done: dict[str, Any] = {}

    def job(self, spec: RunSpec, twin: bool = False) -> Job:
        """`twin` gives it a folder of its own, although another job of the sweep is the same run."""
        config = spec.config
        if self.elsewhere:
            hardware = assumed_hardware(config.hardware)
            config = overridden(config, {"hardware.precision": hardware.precision})
        else:
            hardware = self._once(lambda: resolve_hardware(config.hardware), config.hardware)
        # With LoRA, the activations of one sequence can need more memory than everything else.
        model = config.model
        is_large = model.context * model.n_layers * model.d_model > MOST_ACTIVATIONS and hardware.device != "cuda"
        if config.train.lora and is_large and not spec.gives("train.recompute"):
            note_once("lm sets train.recompute=true to save gigabytes. A shorter model.context would train faster.")
            config = overridden(config, {"train.recompute": True})

        job = Job(config, hardware, Origin(self.command, spec.choices, spec.arm, spec.variant, spec.automatic_keys))
        corpus = self._read_text(job, spec)
        job = self._examine(job, corpus)
        job = self._count_steps(job, spec, corpus)
        if fitted := {key: rule.at(job.passes) for key, rule in spec.by_passes.items()}:
            job = self._examine(replace(job, config=overridden(job.config, fitted)), corpus)
        is_untimed = bool(job.config.train.minutes) and job.timing_key not in self.timings
        if not is_untimed:
            job = _with_fitting_warmup(job, spec)
        job = self._identify(job, spec, twin, is_untimed)
        self._try_own_code(job, corpus)
        return job

    def corpus(self, config: Config, fingerprint: str | None = None) -> Corpus:
        text = config.data, config.tokenizer, earlier_model(config), config.run.resume, config.run.extend
        return self._once(lambda: load_corpus(config, fingerprint), text)

    def with_text_aside(self, corpus: Corpus) -> Corpus:
        return self._once(corpus.with_text_aside, corpus.cache_key, corpus.fingerprint, corpus.symbols)

    def catalog(self, config: Config) -> Catalog:
        return self._once(lambda: Catalog(config.plugins), config.plugins)

    def _read_text(self, job: Job, spec: RunSpec) -> Corpus:
        config = job.config

        def check_memory(*vocab_size: int) -> None:
            if not self.elsewhere:
                needs = config.model, config.train, job.hardware, vocab_size
                self._once(lambda: require_room(config, job.hardware, *vocab_size), needs)

        check_memory()  # Reading the text can take minutes, so a model that is far too large is refused first.
        repeated = run_behind(spec, "data.path")
        stored = repeated.manifest() if repeated else spec.original
        corpus = self.corpus(config, stored.data_fingerprint if stored else None)
        if not (config.run.resume or config.run.extend):
            path = config.tokenizer.path
            whose = "The tokenizer of train.init_from" if config.train.init_from else f"tokenizer.path={path}"
            require_lossless(corpus.summary.lost, whose, "Leave that key out, and lm trains a lossless tokenizer.")
        check_memory(corpus.tokenizer.vocab_size)
        return self._once(corpus.for_trials, corpus.cache_key, corpus.symbols) if job.trial else corpus

    def _examine(self, job: Job, corpus: Corpus) -> Job:
        """Find the user's code, check its ideas, and count the model's parameters and FLOPs."""
        config = job.config
        optim = config.optim.name, config.optim.schedule, config.optim.options
        named = config.plugins, config.ideas, optim, config.callbacks, config.loggers
        own = self._once(lambda: find_own_code(config, self.catalog(config)), named)
        shape = config.model, corpus.tokenizer.vocab_size, corpus.tokenizer.eod_id
        facts = self._once(lambda: examine(*shape, own.ideas), shape, config.plugins, config.ideas)
        if facts.gpu_fault and job.device != "cpu":
            raise UserError(facts.gpu_fault)
        files = self._once(lambda: _files_read_by(own, job, corpus), shape, named)
        stored = find_model(source) if own.ideas and (source := earlier_model(config)) else None
        ideas = replace(own.ideas, seed=stored.ideas_seed if stored and stored.ideas else config.seed)
        return replace(job, own_code=replace(own, ideas=ideas, files=files), model_facts=facts)

    def _count_steps(self, job: Job, spec: RunSpec, corpus: Corpus) -> Job:
        """Turn the budget into steps, and decide whether to compile."""
        config = job.config
        if job.model_facts.mixes:
            corpus = self.with_text_aside(corpus)
        batching = corpus.fingerprint, len(corpus.train), config.model.context, config.loss, config.tokenizer.symbols
        per_pass = self._once(lambda: training_batches(config, corpus).tokens_per_pass, batching)
        job = replace(job, data_fingerprint=corpus.fingerprint, cache_key=corpus.cache_key, tokens_per_pass=per_pass)
        job = _with_steps(job)
        if round(job.passes) > FEW_PASSES and not (spec.recipe or any(map(spec.gives, BUDGET_KEYS))):
            note_once(f"The text is short, so training stops after {FEW_PASSES} passes. Set train.epochs for more.")
            job = _with_passes(job, FEW_PASSES)

        train = job.config.train
        compile = should_compile(config.hardware.compile, job.device, job.flops, train.minutes)
        work = {key: value for key, value in job.settings.items() if key not in (*SAME_STEP, *spec.by_passes)}
        speed = [compile, *(job.settings[key] for key in keys_of(Kind.SPEED) if key != "hardware.compile")]
        resolved = _resolved(job, spec)
        if work.pop("data.fresh_part") is not None:  # One timing serves all the parts of a text.
            resolved["text"] = config.data.path
        job = replace(job, compile=compile, timing_key=run_id(work, **resolved, speed=speed))
        if timing := self.timings.get(job.timing_key):
            job = _with_steps(job, timing.seconds)

        # For model=auto, a budget in minutes or FLOPs is only an upper limit.
        if (recipe := spec.recipe) and (train.minutes or train.flops) and job.passes > recipe.most_passes:
            more = (
                "Only more text would give a better one." if recipe.is_largest else "A larger budget buys a larger one."
            )
            note_once(
                f"model=auto stops after {recipe.most_passes} passes, at {recipe.most_passes / job.passes:.0%} of the "
                f"budget, because more passes would not help this model. {more}"
            )
            job = _with_passes(job, recipe.most_passes)
        return job

    def _identify(self, job: Job, spec: RunSpec, twin: bool, is_untimed: bool) -> Job:
        """Give the job its id and its folder."""
        job = replace(job, code_hash=code_hash())
        run = job.config.run
        if run.resume:
            folder = RunFolder(Path(run.resume))
            check_resume(folder, job)
            manifest = folder.manifest()
            job = replace(job, folder=folder, id=manifest.id, steps=manifest.steps or job.steps)
        else:
            weights = starting_weights(job, is_untimed)
            start = self._once(lambda: file_digest(weights), weights) if weights else None
            apart = [spec.arm, spec.variant.budget_multiple] if twin else None
            id = run_id(job.settings, **_resolved(job, spec), steps=job.steps, start=start, twin=apart)
            # Another command may have made the same run under another label, so its folder is found by the id.
            parent = Path(run.root, run.name, TRIALS_FOLDER if job.trial else "")
            existing = self._once(lambda: folders_by_id(parent), parent)
            preset = "" if "model" in spec.arm else spec.choices.get("model", "")
            name = folder_name(f"{preset} {job.origin.arm_label}", job.config.seed, id)
            job = replace(job, id=id, folder=RunFolder(existing.setdefault(id, parent / name)), start_digest=start)
        # Compiling changes the rounding, so a run that is resumed keeps its first choice.
        if job.config.hardware.compile == "auto" and job.folder.exists():
            return replace(job, compile=job.folder.manifest().hardware["compiled"] and can_compile(job.device))
        return job

    def _try_own_code(self, job: Job, corpus: Corpus) -> None:
        config = job.config
        warnings = list(job.model_facts.warnings)
        if job.model_facts.keeps_state and config.train.recompute:
            warnings.append(
                f"{job.own_code.ideas.title} changes a buffer during training, and recomputing would change it twice. "
                "So lm turns train.recompute off for it."
            )
        if config.loss.sampled_tokens and not job.model_facts.plain_loss:
            raise UserError(
                f"{job.own_code.ideas.title} changes the head, the logits or the loss, so it needs the whole "
                "vocabulary. Set loss.sampled_tokens=null, in every arm of a comparison."
            )
        if schedule := job.own_code.schedule:
            self._once(lambda: check_schedule(schedule, job.steps), job.fingerprints, schedule.options, job.steps)
        if job.own_code.optimizer:
            model = functools.partial(starting_model, job, corpus.tokenizer, warm=False)
            self._once(
                lambda: check_optimizer(job, model), job.fingerprints, config.optim.options, config.ideas, config.model
            )
        if config.callbacks or config.loggers:
            from lm.training.callbacks import check_attachments

            warnings += self._once(lambda: check_attachments(job), config.callbacks, config.loggers)
        for warning in warnings:
            warn_once(warning)

    def _once(self, work: Callable[[], Value], *depends_on: object) -> Value:
        """Do the work only if the same piece of code has not done it for the same values before."""
        if (key := repr((work.__code__, depends_on))) not in self._done:
            self._done[key] = work()
        return self._done[key]


def _resolved(job: Job, spec: RunSpec) -> dict[str, object]:
    """Return the parts of a run's identity that its settings do not show as they are written."""
    return {
        "text": job.data_fingerprint,
        "hardware": [job.device, job.config.hardware.ranks, job.hardware.precision],
        "code": job.fingerprints,
        "swept": {key: value for key, value in spec.varied.items() if is_of(key, Kind.INCIDENTAL)},
    }


def sketch_job(config: Config) -> tuple[Job, int]:
    """Return a rough job for `lm inspect`, and the size of its vocabulary. The text is read only if it matters."""
    job = Job(replace(config, callbacks={}, loggers={}), resolve_hardware(config.hardware))
    vocab_size = config.tokenizer.vocab_size
    if config.train.epochs or config.train.init_from or config.tokenizer.path or config.tokenizer.type == "char":
        corpus = load_corpus(config)
        vocab_size = corpus.tokenizer.vocab_size
        job = replace(job, tokens_per_pass=training_batches(config, corpus).tokens_per_pass)
    own = find_own_code(job.config, Catalog(config.plugins))
    if own.ideas:  # Ideas edit real weights, which must fit in memory.
        require_room(config, job.hardware, vocab_size)
    job = replace(job, own_code=own, model_facts=examine(config.model, vocab_size, 0, own.ideas))
    return _with_steps(job), vocab_size


def find_own_code(config: Config, catalog: Catalog) -> OwnCode:
    """The ideas get seed 0 here, so that a budget in FLOPs gives the same number of steps for every seed."""
    ideas = Ideas({name: Choice(catalog.idea(name), options) for name, options in config.ideas.items()}, seed=0)
    definition = catalog.find("optimizer", config.optim.name)
    named = dict([*_targets("callbacks", config.callbacks), *_targets("loggers", config.loggers)])
    targets = {key: own for key, path in named.items() if (own := catalog.target(path))}
    options = dict(config.optim.options)
    schedule = None
    if own := catalog.find("schedule", config.optim.schedule):
        schedule = Choice(own, {name: options.pop(name) for name in own.options if name in options})
    return OwnCode(ideas, Choice(definition, options) if definition else None, targets, schedule=schedule)


def _targets(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield every `_target_`, at any depth. An item of a list is named by its index."""
    if key.endswith("._target_"):
        yield key, str(value)
    elif isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _targets(f"{key}.{name}", item)


def _files_read_by(own: OwnCode, job: Job, corpus: Corpus) -> dict[Path, str]:
    """Return the digest of each file that the user's code reads in a short trial run."""
    config = job.config
    tokenizer = corpus.tokenizer
    codes = [definition.code for definition in own.acting(job.settings).values() if not definition.built_in]
    if not codes:
        return {}

    def run_once() -> None:
        model = own.ideas.applied_to(fresh_model(config.model, tokenizer.vocab_size, tokenizer.eod_id, seed=0))
        probe = Probe(model, min(config.model.context, PROBE_TOKENS))
        probe.read_text()
        probe.batch(0)
        for training in False, True:
            probe.run(probe.ids(0), training)
        if own.optimizer:
            own.optimizer(model, config.optim.lr)
        if own.schedule:
            own.schedule(0.5)

    options = [value for options in (*config.ideas.values(), config.optim.options) for value in options.values()]
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        return files_read(codes, options, run_once)


def _with_steps(job: Job, seconds_per_step: float = math.inf) -> Job:
    """A budget in tokens or passes is rounded up, and any other to the nearest step."""
    train = job.config.train
    per_step = job.config.tokens_per_step
    costs = per_step / seconds_per_step, job.flops_per_token, job.model_facts.parameters
    steps = budget_in_tokens(train, per_step, job.tokens_per_pass, *costs) / per_step
    whole = math.ceil(steps) if train.tokens or train.epochs else max(1, round(steps))
    return replace(job, steps=1 if train.frozen else whole)  # A frozen model's one step only shows the training loss.


def _with_passes(job: Job, passes: int) -> Job:
    return _with_steps(replace(job, config=overridden(job.config, {"train.epochs": float(passes)})))


def _with_fitting_warmup(job: Job, spec: RunSpec) -> Job:
    optim = job.config.optim
    if optim.warmup >= job.steps and not spec.gives("optim.warmup"):
        shorter = int(WARMUP_SHARE * job.steps)
        note_once(f"The run has only {job.steps} steps, so it warms up for {shorter} instead of {optim.warmup}.")
        origin = replace(job.origin, automatic=[*job.origin.automatic, "optim.warmup"])
        return replace(job, config=overridden(job.config, {"optim.warmup": shorter}), origin=origin)
    if optim.warmup > job.steps:
        warn_once(
            f"optim.warmup={optim.warmup} is longer than the run's {job.steps} steps, so the learning rate never "
            "reaches optim.lr. Lower it, or train for longer."
        )
    return job
