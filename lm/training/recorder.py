"""What happens between optimizer steps: validation, logging, checkpoints and stopping."""

import math
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer

from lm.data.corpus import Corpus
from lm.data.masks import BLOCKS, blocks_of, trained_in_validation, validation_parts
from lm.data.token_streams import by_source
from lm.errors import Diverged, Stopped
from lm.ideas.chosen import NO_IDEAS
from lm.inference.language_model import LanguageModel
from lm.inference.scoring import exactly, ids_in, losses_by_token, predictions, score_of, windows
from lm.model.context import ambient
from lm.model.layers import Attention
from lm.model.transformer import Transformer
from lm.ops.attention import hide_unseen, repeat_heads
from lm.ops.linear import quick_linear_maps
from lm.schema import overridden
from lm.storage import metrics
from lm.storage.checkpoint import TrainingState, require_storable, save_checkpoint
from lm.storage.identity import acting_callbacks
from lm.storage.model_folder import find_model
from lm.training.callbacks import SCORE_FOR_CALLBACKS, Attachments
from lm.training.hardware import Ranks, peak_memory_bytes
from lm.training.job import Job, load_corpus, training_batches
from lm.training.module import TrainingModule
from lm.training.process import release_memory
from lm.training.starting_model import inherits_ideas, read_training_text, trained_among
from lm.training.wandb_mirror import forgiven

OPENING_TOKENS = 64
OPENING_EVERY = 256
GATE_FLOPS = 1e12  # This limits the held-out text on which a large model's gate is fitted.
FEWEST_GATE_TOKENS = 3072


def fit_mixer(model: Transformer, tokens: np.ndarray, trained: np.ndarray, batch_size: int) -> None:
    """Fit the gate on the tokens that `trained` marks. It depends on the weights alone, so resuming is exact."""
    mixer = model.hooks.mixer
    # Short windows stand for short prompts. A gate that has never seen those makes samples repeat themselves.
    openings = windows(len(tokens), min(OPENING_TOKENS, model.max_length), OPENING_EVERY)
    parts = windows(len(tokens), model.max_length) + openings
    rows = []
    with exactly(model), quick_linear_maps(model.device), mixer.recording() as recorded:
        for places, _, targets in predictions(model, tokens, parts, batch_size):
            distributions = recorded.pop()
            probabilities = distributions.probabilities_of(targets.view(places.shape))
            columns = distributions.features, distributions.totals, probabilities
            rows.append([column.cpu()[torch.from_numpy(trained[places])] for column in columns])
    if sum(len(features) for features, _, _ in rows):
        with torch.autocast("cpu", enabled=False), torch.inference_mode(False):
            mixer.fit(*map(torch.cat, zip(*rows, strict=True)))


PROBED_WINDOWS = 4
PROBED_LOGITS = 2**21  # So many attention logits at a time take very little memory.
MOST_BATCH_TOKENS = 16384  # in a batch of windows that are longer than the context


def windows_at_once(job: Job) -> int:
    model = job.config.model
    most = job.micro_batch_size
    return most if model.max_length == model.context else min(most, max(1, MOST_BATCH_TOKENS // model.max_length))


class Validated(NamedTuple):
    """The outcome of one validation."""

    scores: dict[str, float]  # by their names in metrics.jsonl
    part_nats: list[float]
    block_nats: list[float]


class Validation:
    """A job's validation text, ready to score a model on."""

    def __init__(self, job: Job, corpus: Corpus) -> None:
        self.corpus = corpus
        self.batch_size = windows_at_once(job)
        self.trained = trained_in_validation(corpus, job.config.loss.ignore_symbols, job.config.loss.ignore_roles)
        self.judged = self.trained.flags if self.trained else 1  # the tokens that the run's score is on
        self.parts = validation_parts(corpus)
        self.blocks = blocks_of(corpus.val, self.parts.sizes, corpus.tokenizer.eod_id)
        self.config = job.config
        self.gate_tokens = max(FEWEST_GATE_TOKENS, int(GATE_FLOPS / job.model_facts.forward_flops))

    def by_source(self, values: np.ndarray) -> list[float]:
        """Sum a value of each token by source, over the tokens that the run is judged by."""
        return [float(part.sum()) for part in by_source(values * self.judged, self.corpus.val_sizes)]

    def by_block(self, values: np.ndarray) -> list[float]:
        """Sum a value of each token by block, over the tokens that the run is judged by."""
        return np.bincount(self.blocks, values * self.judged, BLOCKS).tolist()

    def best_score(self, state: TrainingState) -> float:
        return state.best_val_bpb_trained if self.trained else state.best_val_bpb

    def loaded(self, model: Transformer) -> LanguageModel:
        """Wrap the model as `lm.load` would, to generate text with it."""
        return LanguageModel(model, self.corpus.tokenizer, self.corpus.speakers(self.config.loss.ignore_roles))

    def fit_mixer(self, model: Transformer) -> None:
        if aside := self.corpus.aside:
            trained = trained_among(aside.val, aside.val_marked, self.config, aside)
            fit_mixer(model, aside.val[: self.gate_tokens], trained & aside.val_scored.flags, self.batch_size)

    def of(self, model: Transformer, ranks: Ranks) -> Validated:
        tokens = self.corpus.val
        trained = self.trained
        ours = windows(len(tokens), model.max_length)[ranks.rank :: ranks.count]
        scored = self.corpus.val_scored.flags
        losses = ranks.sum(losses_by_token(model, tokens, ours, self.batch_size)) * scored
        score = score_of(losses[scored], self.corpus.val_bytes)
        row = {
            metrics.VAL_LOSS: score.loss,
            metrics.VAL_PERPLEXITY: score.perplexity,
            metrics.VAL_BPB: score.bpb,
            metrics.MAX_ATTENTION_LOGIT: max_attention_logit(model, tokens),
        }
        if trained:
            score = score_of(losses[trained.flags], trained.bytes)
            row |= {metrics.VAL_LOSS_TRAINED: score.loss, metrics.VAL_BPB_TRAINED: score.bpb}
        if len(self.corpus.val_sizes) > 1:
            sources = zip(self.by_source(losses), self.by_source(self.parts.sizes), strict=True)
            row |= {metrics.source_bpb(n): nats / math.log(2) / size for n, (nats, size) in enumerate(sources) if size}
        return Validated(row, self.parts.totals(losses), self.by_block(losses))


def max_attention_logit(model: Transformer, tokens: np.ndarray) -> float:
    """Return the largest attention logit of any layer on the first few windows. Fused attention hides them."""
    peaks = []

    def record(attention: Attention, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        x, *given = *inputs, *named.values()
        context = given[0] if given else ambient.context
        q, k, _ = attention.project(x, context.fork())
        _, heads, time, size = q.shape
        k = repeat_heads(k, heads)
        rows = max(1, PROBED_LOGITS // (heads * time))
        for start in range(0, time, rows):
            end = start + rows
            mask = None if context.mask is None else context.mask[..., start:end, :end]
            peaks.append(hide_unseen(q[:, :, start:end] @ k[:, :, :end].mT * size**-0.5, mask).amax())

    with ExitStack() as hooks, exactly(model):
        for module in model.modules():
            if isinstance(module, Attention):
                hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        for window in windows(len(tokens), model.config.context)[: PROBED_WINDOWS if model.blocks else 0]:
            for member in model.members:
                member(ids_in([window], tokens, model.device)[:, :-1])
    return float(torch.stack(peaks).max()) if peaks else math.nan  # An idea may have replaced all attention.


class Watcher:
    """A subclass shows a job's progress, and may ask it to stop. This base class does neither."""

    stop_signal = 0  # Once it is set, the job saves at the end of its step and stops.

    def stepping(self, first_step: int) -> AbstractContextManager[object]:
        """Return a context that is entered around the steps."""
        return nullcontext()

    def logged(self, row: Mapping[str, float]) -> None:
        """Take note of a row of metrics.jsonl."""

    def stepped(self, step: int) -> None:
        """Take note that a step has ended."""


@dataclass(eq=False)
class Recorder(Callback):
    """Keeps the run's folder up to date as it trains."""

    module: TrainingModule
    validation: Validation
    state: TrainingState
    ranks: Ranks
    wandb_run: Any
    watcher: Watcher
    attachments: Attachments

    def __post_init__(self) -> None:
        self.job = job = self.module.job
        self.config = job.config
        self.model = self.module.model
        self.corpus = self.validation.corpus
        self.batches = training_batches(job.config, self.corpus)
        self.cleanup = ExitStack()
        self.last_row = self.state.step, self.state.train_seconds
        self.asked_to_end = False  # by a callback
        self.saved_step = self.state.step

    def on_train_start(self, *_: Any) -> None:
        # This must come after Lightning has set its signal handlers, which would stop in the middle of a step.
        self.cleanup.enter_context(self.watcher.stepping(self.state.step))
        if self.state.step == 0 and (init_from := self.config.train.init_from):
            self._write(
                {metrics.STEP: 0, metrics.TOKENS: 0, metrics.SECONDS: 0.0} | self._starting_scores(init_from), {}
            )
            if inherits_ideas(self.config):  # They read the new text only now, so that it does not help that score.
                read_training_text(self.model.hooks.mixer.readers, self.config, self.corpus)
        if self.state.unscored_row:
            self._log_with_scores()
        self.step_began = self.last_save = time.perf_counter()

    def _starting_scores(self, init_from: str) -> dict[str, float]:
        """Score the untouched model, which is what fine-tuning has to beat."""
        config = self.config
        ideas = self.job.own_code.ideas
        stored = find_model(init_from)
        corpus = self.corpus
        if corpus.tokenizer.roles and not (stored.tokenizer().roles or config.loss.ignore_roles or self.job.trial):
            # It has never seen a speaker's token, so it gets the same chats with the names spelt out.
            corpus = load_corpus(overridden(config, {"tokenizer.add_roles": False}))
        else:
            scores = self._validate()  # If no step does better, these weights stay the best.
            if stored.ideas or ideas.only_mix:
                return scores
        untouched = stored.build(config.model, corpus.tokenizer, ideas if stored.ideas else NO_IDEAS)
        untouched.additions.cacheable = self.job.model_facts.cacheable
        scores = Validation(self.job, corpus).of(untouched.to(self.module.device), self.ranks).scores
        del untouched
        release_memory()
        return scores

    def on_train_end(self, *_: Any) -> None:
        if acting_callbacks(self.job.settings):  # One may have changed the weights, and the score must be theirs.
            scores = self._validate()
            if self.ranks.leads:
                *earlier, last = self.job.folder.metrics()
                self.job.folder.write_metrics([*earlier, last | _finite(scores)])
        self._save_last()
        self.cleanup.close()
        if number := self.ranks.max([self.watcher.stop_signal])[0]:  # It came during the last step or validation.
            raise Stopped(int(number))

    def on_exception(self, trainer: Trainer, module: object, exception: BaseException) -> None:
        with self.cleanup, suppress(Exception):  # The first error is the one to show.
            # The run can be saved if the failed step has changed nothing yet, and no other rank is waiting.
            is_whole = self.saved_step < self.state.step == self.module.steps_done and self.ranks.count == 1
            changes_early = self.job.model_facts.keeps_state or acting_callbacks(self.job.settings)
            if is_whole and not (changes_early or isinstance(exception, Diverged)):
                self._save_last()
        if self.watcher.stop_signal and isinstance(exception, RuntimeError):  # Ctrl-C kills the compiler too.
            raise Stopped(self.watcher.stop_signal) from exception

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step = self.module.steps_done
        state = self.state
        train = self.config.train
        self.asked_to_end |= trainer.should_stop
        trainer.should_stop = False  # Training must not end before the step is complete and validated.
        if step == state.step:
            return  # Gradients are still being accumulated.
        state.step = step
        overdue = time.perf_counter() - self.last_save > 60 * train.save_minutes
        stop_signal, save_now, ends = self.ranks.max([self.watcher.stop_signal, overdue, self.asked_to_end])
        validates = step % self.job.eval_every == 0 or step == self.job.steps or ends
        logs = validates or step % train.log_every == 0 or step == 1
        saves = stop_signal or save_now or (train.save_every and step % train.save_every == 0)

        losses = self._read_losses() if logs or saves else {}
        state.train_seconds += time.perf_counter() - self.step_began
        row = {metrics.STEP: step, **losses, **self._measure()} if logs else {}
        if validates:
            state.unscored_row = row
            state.stopped_early = bool(ends)
            self._save_last()  # This comes first, so that a failure in validation loses no training.
            self._log_with_scores()
        elif logs:
            self._write(row, self.attachments.share(self.module, row))
        if trainer.should_stop:
            return  # on_train_end saves it, once the callbacks have finished.
        if saves:
            self._save_last()
        if stop_signal:
            saved = f"Stopped and saved at step {step} of {self.job.steps}. Repeat the command to go on."
            raise Stopped(int(stop_signal), saved)
        self.watcher.stepped(step)
        self.step_began = time.perf_counter()

    def _read_losses(self) -> dict[str, float]:
        """Check every step since the last call, and return the latest. Only here does the host wait for a GPU."""
        pending = self.module.loss_terms
        ours = torch.stack(pending).unflatten(0, (-1, self.job.micro_batches_per_step)).mean(1) / self.ranks.count
        pending.clear()
        for step, terms in enumerate(self.ranks.sum(ours.tolist()).tolist(), self.state.step - len(ours) + 1):
            self._require_finite(sum(terms), step)
        loss, z_term, extra = terms
        # A step without targets has a loss of 0, which would pass for a perfect prediction.
        latest = (
            {metrics.TRAIN_LOSS: loss, metrics.Z_TERM: z_term} if loss and not self.batches.is_blank(step - 1) else {}
        )
        return latest | {metrics.EXTRA_LOSS: extra} if self.module.objective.has_extra_term else latest

    def _require_finite(self, value: float, step: int) -> None:
        if not math.isfinite(value):
            kept = self.job.folder.checkpoint("last")
            where = f" The last good checkpoint is {kept}." if kept.exists() else ""
            raise Diverged(
                f"Training diverged: the loss is not finite at step {step}. Lower optim.lr, raise optim.warmup, or try "
                f"model.qk_norm=true.{where}",
                step,
            )

    def _log_with_scores(self) -> None:
        """Carry out the validation that is due, and end the training if that was its last."""
        state = self.state
        trainer = self.module.trainer
        row = state.unscored_row
        state.unscored_row = {}
        self.attachments.share(self.module, row, "on_validation_start", "on_validation_epoch_start")
        row |= self._validate()
        scored = row | {SCORE_FOR_CALLBACKS: metrics.score(row)}
        self._write(row, self.attachments.share(self.module, scored, "on_validation_epoch_end", "on_validation_end"))
        ends = bool(self.ranks.max([state.stopped_early or trainer.should_stop])[0])
        state.stopped_early = ends and state.step < self.job.steps
        trainer.should_stop = ends or state.step == self.job.steps

    def _write(self, row: dict[str, float], from_callbacks: dict[str, float]) -> None:
        self.state.logged_step = self.state.step
        if not self.ranks.leads:
            return
        whole: dict[str, Any] = _finite(row | from_callbacks)
        self.job.folder.append_metrics(whole)
        if self.wandb_run:
            if metrics.VAL_BPB in row and self.config.wandb.samples:
                with self.module.scored_weights():
                    whole["sample"] = self.validation.loaded(self.model).generate(max_new_tokens=64, seed=0)
            with forgiven():
                self.wandb_run.log(whole)
        for logger in self.attachments.loggers:  # Lightning itself passes on what the callbacks log.
            logger.log_metrics(_finite(row), self.state.step)
            logger.save()
        self.watcher.logged(_finite(row))

    def _measure(self) -> dict[str, float]:
        job = self.job
        state = self.state
        parts = self.module.optimizer.parts
        step, seconds = self.last_row
        self.last_row = state.step, state.train_seconds
        speed = (state.step - step) * job.config.tokens_per_step / (state.train_seconds - seconds)
        state.peak_memory_bytes = max(state.peak_memory_bytes, peak_memory_bytes(job.device))
        row = {
            metrics.TOKENS: state.step * job.config.tokens_per_step,
            metrics.SECONDS: state.train_seconds,
            metrics.GRAD_NORM: float(self.module.grad_norm),
            metrics.LEARNING_RATE: float(parts[0].param_groups[0]["lr"]),
            metrics.ADAMW_LEARNING_RATE: float(parts[-1].param_groups[0]["lr"]),
            metrics.TOKENS_PER_SECOND: speed,
            metrics.PEAK_MEMORY: state.peak_memory_bytes / 2**20,
        }
        if peak_flops := job.hardware.peak_flops:
            row[metrics.MFU] = speed * job.flops_per_token / (peak_flops * self.ranks.count)
        return row

    def _validate(self) -> dict[str, float]:
        """Score the model, and save its weights if they are the best so far."""
        state = self.state
        began = time.perf_counter()
        with self.module.scored_weights():
            if state.step:
                self.validation.fit_mixer(self.model)
            scores, state.part_nats, state.block_nats = self.validation.of(self.model, self.ranks)
        self._require_finite(scores[metrics.VAL_LOSS], state.step)
        state.val_seconds += time.perf_counter() - began
        shares = enumerate(self.corpus.shares or ())
        weighted = sum(share * scores.get(metrics.source_bpb(source), 0) for source, share in shares)
        if 0 < weighted < state.best_weighted_bpb and not self.config.data.val_path:
            # A source with little weight may fill the validation text. It must not make earlier weights the best.
            state.best_weighted_bpb = weighted
            state.best_val_bpb = state.best_val_bpb_trained = math.inf
        best = self.validation.best_score(state)
        state.best_val_bpb = min(state.best_val_bpb, scores[metrics.VAL_BPB])
        state.best_val_bpb_trained = min(state.best_val_bpb_trained, scores.get(metrics.VAL_BPB_TRAINED, math.inf))
        if metrics.score(scores) < best and self.ranks.leads:
            save_checkpoint(self.job.folder.checkpoint("best"), self._weights())
        return scores

    def _weights(self) -> dict[str, Any]:
        with self.module.scored_weights():
            return {"tally": asdict(self.state), "model": self.model.trained_state()}

    def _save_last(self) -> None:
        module = self.module
        # An update can ruin the weights one step before the loss shows it.
        largest = [weight.detach().abs().max() for weight in module.optimizer.weights if weight.numel()]
        self._require_finite(float(torch.stack(largest).max()), self.state.step)
        attached = self.attachments.callbacks and self.attachments.checkpoint(module)
        if self.ranks.leads:
            saved = self._weights()
            saved |= {
                "optimizer": module.optimizer.state_dict(),
                "scaler": module.trainer.precision_plugin.state_dict(),
            }
            if average := module.average.aside:
                saved["unaveraged"] = {name: self.model.get_parameter(name).detach() for name in average}
            if attached:
                saved["attachments"] = require_storable(attached, "A callback's state")
            save_checkpoint(self.job.folder.checkpoint("last"), saved)
        self.ranks.sum([0])  # The other ranks wait here for the leader.
        self.saved_step = self.state.step
        self.last_save = time.perf_counter()


def _finite(row: dict[str, float]) -> dict[str, float]:
    """JSON has no infinity, and fp16 overflows now and then."""
    return {name: value for name, value in row.items() if math.isfinite(value)}
