"""From a spec to its job. Whatever is wrong with a job comes out here, before any starts. Writes nothing."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from lm.config.composing.by_passes import fitted
from lm.config.composing.starting_model import LONGEST_CONTEXT
from lm.config.sweep import RunSpec
from lm.console import say_aside, warn
from lm.data.corpus import Corpus
from lm.errors import UserError
from lm.files import file_digest
from lm.ideas.checks.examine import ModelFacts, examine
from lm.keys import Kind
from lm.launch.planning.budget import FEW_PASSES, total_steps, with_few_passes, with_short_warmup
from lm.launch.planning.own_code import files_of, find_own_code
from lm.launch.planning.resuming import check_extension, check_resume
from lm.ops.compiler import can_compile
from lm.plugins.catalog import Catalog
from lm.plugins.monkeypatches import require_unpatched
from lm.runs import identity
from lm.runs.folder import RunFolder
from lm.runs.model_folder import find_model
from lm.runs.own_code import edited_ideas
from lm.runs.sweep_record import Timing
from lm.schema import BUDGET_KEYS, Config, is_of, keys_of, settings_of
from lm.training.job import Job, Origin, OwnCode, earlier_model, load_corpus, training_batches
from lm.training.machine.hardware import Hardware, assumed_hardware, require_room, resolve_hardware, should_compile
from lm.training.starting_model import check_start, starting_model

TRIALS_FOLDER = ".trials"  # reports pass over hidden folders
Value = TypeVar("Value")


class Planner:
    """Does each slow thing once, however many jobs share it."""

    def __init__(self, command: str = "", on_cluster: bool = False, auto_seeds: bool = False) -> None:
        require_unpatched()
        self.command, self.on_cluster, self.auto_seeds = command, on_cluster, auto_seeds
        self.timings: dict[str, Timing] = {}  # by timing key; until its arm is timed, a job of minutes has one step
        self._done: dict[str, Any] = {}

    def job(self, spec: RunSpec, *, rung: float | None = None, trial: bool = False, twin: bool = False) -> Job:
        """`twin` keeps it apart from another job of the sweep that would be the same run."""
        config, hardware = self._place(spec.config)
        self._require_room(config, hardware)  # also before the text is read, which can take minutes
        corpus, own, settings = self._corpus_for(spec, trial), self._own_code(config), settings_of(config)
        self._require_room(config, hardware, corpus.tokenizer.vocab_size)
        model_facts, tokens_per_pass = self._findings(config, corpus, own), self._tokens_per_pass(config, corpus)
        reading = ["files", own.fingerprints(settings), config.ideas, config.optim.options, config.model]
        own = replace(own, files=self._once(reading, lambda: files_of(own, config, corpus.tokenizer)))
        fingerprints = own.fingerprints(settings)
        resolved: dict[str, object] = {
            "text": corpus.fingerprint,
            "hardware": [hardware.device, config.hardware.ranks, hardware.precision],
            "code": fingerprints,
            "swept": {key: value for key, value in spec.varied.items() if is_of(key, Kind.INCIDENTAL)},
        }

        steps = total_steps(config, model_facts, tokens_per_pass)
        if (shorter := with_few_passes(config, spec, steps * config.tokens_per_step / tokens_per_pass)) is not config:
            self.note(f"The text is short, so training stops after {FEW_PASSES} passes. Set train.epochs for more.")
            config, settings = shorter, settings_of(shorter)
            steps = total_steps(config, model_facts, tokens_per_pass)
        flops = model_facts.training_flops * steps * config.tokens_per_step
        compile = should_compile(config.hardware.compile, hardware.device, flops, config.train.minutes)
        free = "seed", "optim.lr", "optim.warmup", "train.eval_every", *BUDGET_KEYS, *spec.by_passes
        work = {key: value for key, value in settings.items() if key not in free}
        timing_key = identity.run_id(work, **resolved, speed=[compile, *map(settings.get, keys_of(Kind.SPEED))])
        untimed = config.train.minutes and timing_key not in self.timings
        if config.train.minutes and not untimed:
            steps = resolved["steps"] = total_steps(
                config, model_facts, tokens_per_pass, self.timings[timing_key].seconds
            )
        if spec.by_passes:
            passes = steps * config.tokens_per_step / tokens_per_pass
            config = fitted(config, spec.by_passes, passes)
            own, settings = replace(self._own_code(config), files=own.files), settings_of(config)
            model_facts = self._findings(config, corpus, own)

        automatic = ["optim.lr"] * spec.auto_rate + ["seed"] * self.auto_seeds + [*spec.by_passes]
        if not untimed and (shorter := self._with_fitting_warmup(config, spec, steps)) is not config:
            config, settings = shorter, settings_of(shorter)
            automatic.append("optim.warmup")
        origin = Origin(self.command, spec.choices, spec.arm, rung, automatic)
        if config.run.resume:
            folder = RunFolder(Path(config.run.resume))
            check_resume(folder, config, corpus, own)
            run_id, steps = folder.manifest().id, folder.manifest().steps or steps
        else:
            start = self._start(config, corpus, own, None if untimed else steps)
            run_id = identity.run_id(settings, **resolved, start=start, twin=[spec.arm, rung] * twin)
            folder = self._folder(config, origin, run_id, trial)
        # Compiling changes the rounding, so a run keeps to its first choice.
        if config.hardware.compile == "auto" and folder.exists():
            compile = folder.manifest().hardware["compiled"] and can_compile(hardware.device)
        job = Job(
            config=config,
            origin=origin,
            hardware=hardware,
            own_code=own,
            model_facts=model_facts,
            compile=compile,
            steps=steps,
            tokens_per_pass=tokens_per_pass,
            data_fingerprint=corpus.fingerprint,
            cache_key=corpus.cache_key,
            code_hash=identity.code_hash(),
            fingerprints=fingerprints,
            id=run_id,
            timing_key=timing_key,
            folder=folder,
            trial=trial,
        )
        self._check_own_code(job, corpus)
        return job

    def corpus(self, config: Config, fingerprint: str | None = None) -> Corpus:
        source = [config.data, config.tokenizer, earlier_model(config), config.run.resume, config.run.extend]
        return self._once(["text", source], lambda: load_corpus(config, fingerprint))

    def _corpus_for(self, spec: RunSpec, trial: bool) -> Corpus:
        corpus = self.corpus(spec.config, _repeated_text(spec))
        tokenizer = spec.config.tokenizer.path
        if corpus.summary.loses_text and tokenizer and not spec.sources["tokenizer.path"].stored:
            raise UserError(
                f"tokenizer.path={tokenizer} loses some of this text (line breaks, spaces or rare characters), which "
                "would flatter the score. Leave it out, and lm trains one that loses nothing."
            )
        return self._once(["trial text", corpus.cache_key, corpus.symbols], corpus.for_trials) if trial else corpus

    def _with_fitting_warmup(self, config: Config, spec: RunSpec, steps: int) -> Config:
        shorter, warmup = with_short_warmup(config, spec, steps), config.optim.warmup
        if shorter is not config:
            self.note(f"A run of {steps} steps warms up for {shorter.optim.warmup}, in place of {warmup}.")
        elif warmup > steps:
            self.warn(
                f"optim.warmup={warmup} is longer than the run's {steps} steps, so the rate never reaches optim.lr. "
                "Lower it, or train for longer."
            )
        return shorter

    def note(self, text: str) -> None:
        self._once(["note", text], lambda: say_aside(f"Note: {text}"))

    def catalog(self, config: Config) -> Catalog:
        return self._once(["catalog", config.plugins], lambda: Catalog(config.plugins))

    def warn(self, text: str) -> None:
        self._once(["warning", text], lambda: warn(text))

    def _once(self, key: list[object], work: Callable[[], Value]) -> Value:
        if (text := repr(key)) not in self._done:
            self._done[text] = work()
        return self._done[text]

    def _place(self, config: Config) -> tuple[Config, Hardware]:
        if not self.on_cluster:
            return config, self._once(["hardware", config.hardware], lambda: resolve_hardware(config.hardware))
        hardware = assumed_hardware(config.hardware)
        return replace(config, hardware=replace(config.hardware, precision=hardware.precision)), hardware

    def _require_room(self, config: Config, hardware: Hardware, *vocab_size: int) -> None:
        if not self.on_cluster:
            needs = config.model, config.train.recompute, hardware, vocab_size
            self._once(["room", needs], lambda: require_room(config, hardware, *vocab_size))

    def _own_code(self, config: Config) -> OwnCode:
        named = config.plugins, config.ideas, config.optim.name, config.optim.options, config.callbacks, config.loggers
        own = self._once(["code", named], lambda: find_own_code(config, self.catalog(config)))
        stored = find_model(source) if own.ideas and (source := earlier_model(config)) else None
        seed = stored.ideas_seed if stored and stored.ideas else config.seed
        return replace(own, ideas=replace(own.ideas, seed=seed))

    def _findings(self, config: Config, corpus: Corpus, own: OwnCode) -> ModelFacts:
        """On one seed for all, so that a budget in FLOPs comes to the same steps whichever seed is asked for first."""
        shape, ideas = (config.model, corpus.tokenizer.vocab_size, corpus.tokenizer.eod_id), replace(own.ideas, seed=0)
        code = [choice.definition.fingerprint for choice in ideas.chosen.values()]
        return self._once(["model", shape, config.ideas, code], lambda: examine(*shape, ideas))

    def _tokens_per_pass(self, config: Config, corpus: Corpus) -> int:
        batching = corpus.fingerprint, config.model.context, config.loss, config.tokenizer.symbols
        return self._once(["pass", batching], lambda: training_batches(config, corpus).tokens_per_pass)

    def _start(self, config: Config, corpus: Corpus, own: OwnCode, steps: int | None) -> object:
        """What stands for the weights that it starts from."""
        if config.run.extend:
            source = RunFolder(Path(config.run.extend))
            check_extension(source, config, corpus, own, steps)
            if kept := [key for key in source.manifest().automatic if key not in ("seed", "optim.lr")]:
                self.warn(
                    f"{', '.join(kept)} stay as they were fitted to the shorter run. A new run would fit them anew."
                )
            return self._once(["weights", source], lambda: file_digest(source.checkpoint("last")))
        if not config.train.init_from:
            return None
        stored = find_model(config.train.init_from)
        check_start(config, own.ideas, stored)
        if config.model.context == LONGEST_CONTEXT < stored.config.context:
            self.note(
                f"Training with a context of {LONGEST_CONTEXT:,} tokens, not that model's {stored.config.context:,}, "
                "saves time and memory. Set model.context for another."
            )
        for name in edited_ideas(stored.ideas, own.ideas):
            self.warn(f"The code of the idea {name} has changed since the model of train.init_from was trained.")
        return self._once(["weights", stored.weights], lambda: file_digest(stored.weights))

    def _check_own_code(self, job: Job, corpus: Corpus) -> None:
        config, warnings = job.config, list(job.model_facts.warnings)
        if job.model_facts.keeps_state and config.train.recompute:
            warnings.append(
                f"{job.own_code.ideas.title} changes a buffer in training, which a second pass would do twice. "
                "So train.recompute is off for it."
            )
        if job.own_code.optimizer:
            from lm.training.optimizers.checks import check_optimizer

            model = functools.partial(starting_model, job, corpus.tokenizer, warm=False)
            self._once(
                ["optimizer", job.fingerprints, config.optim.options, config.ideas, config.model],
                lambda: check_optimizer(job, model),
            )
        if config.callbacks or config.loggers:
            from lm.training.callbacks import check_attachments

            warnings += self._once(["attachments", config.callbacks, config.loggers], lambda: check_attachments(job))
        for warning in warnings:
            self.warn(warning)

    def _folder(self, config: Config, origin: Origin, run_id: str, trial: bool) -> RunFolder:
        """Only the hash identifies a run: another command may have made it under another label."""
        parent = Path(config.run.root, config.run.name, *[TRIALS_FOLDER] * trial)
        existing = self._once(["folders", parent], lambda: _folders_by_id(parent))
        preset = "" if "model" in origin.arm else origin.choices.get("model", "")
        words = re.sub(r"[^\w.+-]+", "-", f"{preset} {origin.arm_label.replace('=', '_')}")
        label = words.encode()[:100].decode(errors="ignore")
        name = f"{label.strip('-')}-seed{config.seed}-{run_id}".lstrip("-.")
        return RunFolder(existing.setdefault(run_id, parent / name))


def _repeated_text(spec: RunSpec) -> str | None:
    """The fingerprint of the tokens, where the text is named by a run's own config."""
    source = spec.sources.get("data.path")
    run = RunFolder(source.file.parent) if source and source.stored and source.file else None
    return run.manifest().data_fingerprint if run and run.exists() else None


def _folders_by_id(parent: Path) -> dict[str, Path]:
    return {path.name.rpartition("-")[2]: path for path in sorted(parent.glob("*-*"), reverse=True)}
