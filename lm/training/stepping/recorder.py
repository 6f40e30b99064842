"""What happens between optimizer steps: logging, validation, checkpoints and stopping."""

import math
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lm.data.corpus import Corpus
from lm.errors import Diverged, Stopped
from lm.inference.language_model import LanguageModel
from lm.storage import metrics
from lm.storage.checkpoint import Tally, require_storable, save_checkpoint
from lm.training.callbacks import SCORE_FOR_CALLBACKS, Attachments
from lm.training.job import training_batches
from lm.training.machine.hardware import peak_memory_bytes
from lm.training.machine.ranks import Ranks
from lm.training.starting_model import inherits_ideas, read_training_text
from lm.training.stepping.module import TrainingModule, micro_batches_per_step
from lm.training.stepping.validation import Validation
from lm.training.wandb_mirror import Mirror

LOSS_TERMS = metrics.TRAIN_LOSS, metrics.Z_TERM, metrics.EXTRA_LOSS


class Watcher:
    """Whoever shows a job's progress and may stop it. This one does neither."""

    stop_signal = 0  # once it is set, the job saves at the end of its step and stops

    def stepping(self, first_step: int) -> AbstractContextManager[object]:
        """Return a context that is entered around the steps."""
        return nullcontext()

    def logged(self, row: Mapping[str, float]) -> None:
        """Take note of a row of metrics.jsonl."""

    def stepped(self, step: int) -> None:
        pass


@dataclass(eq=False)
class Recorder(Callback):
    """Keeps the run's folder up to date as it trains."""

    module: TrainingModule
    corpus: Corpus
    state: Tally
    ranks: Ranks
    mirror: Mirror
    watcher: Watcher
    attachments: Attachments

    def __post_init__(self) -> None:
        self.job = self.module.job
        self.batches = training_batches(self.job.config, self.corpus)
        self.validation = Validation(self.job, self.corpus)
        self.cleanup = ExitStack()
        self.last_row = self.state.step, self.state.train_seconds
        self.asked_to_end = False  # by a callback
        self.saved_step = self.state.step

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        # Only now, since Lightning has just set signal handlers that would stop in the middle of a step.
        self.cleanup.enter_context(self.watcher.stepping(self.state.step))
        if self.state.step == 0 and self.job.config.train.init_from:
            # This is what fine-tuning has to beat. If no step does, these weights stay the best.
            scores = self._validate()
            self._write({metrics.STEP: 0, metrics.TOKENS: 0, metrics.SECONDS: 0.0, **scores}, {})
            if inherits_ideas(self.job.config):  # only now, so that the score above is the earlier model's
                read_training_text(self.module.model.hooks.mixer.readers, self.job.config, self.corpus)
        if self.state.unscored_row:
            self._log_with_scores(trainer)
        self.last_save = time.perf_counter()
        self.step_began = self.last_save

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        if self.attachments.can_act:  # a callback may have changed the weights since, and the score must be theirs
            scores = self._validate()
            if self.ranks.leads:
                *earlier, last = self.job.folder.metrics()
                self.job.folder.write_metrics([*earlier, last | _finite(scores)])
        self._save_last(trainer)
        self.cleanup.close()
        if number := self.ranks.max([self.watcher.stop_signal])[0]:  # it came during the last step or validation
            raise Stopped(int(number))

    def on_exception(self, trainer: Trainer, module: object, exception: BaseException) -> None:
        with self.cleanup, suppress(Exception):  # the first error is the one to show
            if self._has_whole_steps_to_save() and not isinstance(exception, Diverged):
                self._save_last(trainer)
        if self.watcher.stop_signal and isinstance(exception, RuntimeError):  # Ctrl-C kills the compiler too
            raise Stopped(self.watcher.stop_signal) from exception

    def _has_whole_steps_to_save(self) -> bool:
        """Whether a failure can be saved from: its step has changed nothing yet, and no other rank is waiting."""
        changes_early = self.job.model_facts.keeps_state or self.attachments.can_act
        return (
            self.saved_step < self.state.step == self.module.steps_done and self.ranks.count == 1 and not changes_early
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step = self.module.steps_done
        train = self.job.config.train
        self.asked_to_end |= trainer.should_stop
        trainer.should_stop = False  # until the step is whole, and scored
        if step == self.state.step:
            return  # still accumulating
        self.state.step = step
        overdue = time.perf_counter() - self.last_save > 60 * train.save_minutes
        stop_signal, save_now, ends = self.ranks.max([self.watcher.stop_signal, overdue, self.asked_to_end])
        validates = bool(step % self.job.eval_every == 0 or step == self.job.steps or ends)
        logs = validates or step % train.log_every == 0 or step == 1
        saves = stop_signal or save_now or (train.save_every and step % train.save_every == 0)

        losses = self._read_losses() if logs or saves else {}
        self.state.train_seconds += time.perf_counter() - self.step_began
        row = {metrics.STEP: step, **losses, **self._measure()} if logs else {}
        if validates:
            self.state.unscored_row = row
            self.state.stopped_early = bool(ends)
            self._save_last(trainer)  # first, so that a failure in validation loses no training
            self._log_with_scores(trainer)
        elif logs:
            self.attachments.show(trainer, row)
            self._write(row, self.attachments.logged_by_callbacks(trainer))
        if trainer.should_stop:
            return  # it is saved after the callbacks' last word
        if saves:
            self._save_last(trainer)
        if stop_signal:
            saved = f"Stopped and saved at step {step} of {self.job.steps}. Repeat the command to go on."
            raise Stopped(int(stop_signal), saved)
        self.watcher.stepped(step)
        self.step_began = time.perf_counter()

    def _read_losses(self) -> dict[str, float]:
        """Check every step since the last call, and return the latest. Only here does the host wait for a GPU."""
        parts = micro_batches_per_step(self.job.config, self.job.hardware.device)
        ours = torch.stack(self.module.loss_terms).view(-1, parts, len(LOSS_TERMS)).mean(1) / self.ranks.count
        self.module.loss_terms.clear()
        terms = self.ranks.sum(ours.flatten().tolist())
        for index, term in enumerate(terms):
            self._require_finite(term, self.state.step - len(ours) + 1 + index // len(LOSS_TERMS))
        latest = dict(zip(LOSS_TERMS, terms[-len(LOSS_TERMS) :], strict=True))
        # A step without targets has a loss of 0, which would pass for a perfect prediction.
        if self.batches.is_blank(self.state.step - 1) or not latest[metrics.TRAIN_LOSS]:
            del latest[metrics.TRAIN_LOSS], latest[metrics.Z_TERM]
        if not self.module.objective.has_extra_term:
            del latest[metrics.EXTRA_LOSS]
        return latest

    def _require_finite(self, value: float, step: int) -> None:
        if not math.isfinite(value):
            kept = self.job.folder.checkpoint("last")
            where = f" The last good checkpoint is {kept}." if kept.exists() else ""
            raise Diverged(
                f"Training diverged: the loss is not finite at step {step}. Lower optim.lr, raise optim.warmup, or try "
                f"model.qk_norm=true.{where}",
                step,
            )

    def _log_with_scores(self, trainer: Trainer) -> None:
        """Carry out the validation that is due, and end the training if that was its last."""
        state = self.state
        row = state.unscored_row
        state.unscored_row = {}
        self.attachments.show(trainer, row)
        self.attachments.call(trainer, self.module, "on_validation_start", "on_validation_epoch_start")
        row |= self._validate()
        self.attachments.show(trainer, row | {SCORE_FOR_CALLBACKS: metrics.score(row)})
        self.attachments.call(trainer, self.module, "on_validation_epoch_end", "on_validation_end")
        self._write(row, self.attachments.logged_by_callbacks(trainer))
        ends = bool(self.ranks.max([state.stopped_early or trainer.should_stop])[0])
        state.stopped_early = ends and state.step < self.job.steps
        trainer.should_stop = ends or state.step == self.job.steps

    def _write(self, row: dict[str, float], from_callbacks: dict[str, float]) -> None:
        self.state.logged_step = self.state.step
        if self.ranks.leads:
            whole = _finite(row | from_callbacks)
            row = _finite(row)
            samples = metrics.VAL_BPB in row and self.job.config.wandb.samples
            self.job.folder.append_metrics(whole)
            self.mirror.log(whole, self._sample() if samples else None)
            self.attachments.to_loggers(row, self.state.step)  # Lightning passes on the callbacks' own
            self.watcher.logged(row)

    def _measure(self) -> dict[str, float]:
        job = self.job
        state = self.state
        parts = self.module.optimizer.parts
        step, seconds = self.last_row
        self.last_row = state.step, state.train_seconds
        speed = (state.step - step) * job.config.tokens_per_step / (state.train_seconds - seconds)
        state.peak_memory_bytes = max(state.peak_memory_bytes, peak_memory_bytes(job.hardware.device))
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
                self.validation.fit_mixer(self.module.model)
            scores, state.part_nats, state.block_nats = self.validation.of(self.module.model, self.ranks)
        self._require_finite(scores[metrics.VAL_LOSS], state.step)
        state.val_seconds += time.perf_counter() - began
        best = state.best_val_bpb_trained if self.validation.trained else state.best_val_bpb
        state.best_val_bpb = min(state.best_val_bpb, scores[metrics.VAL_BPB])
        state.best_val_bpb_trained = min(state.best_val_bpb_trained, scores.get(metrics.VAL_BPB_TRAINED, math.inf))
        if metrics.score(scores) < best and self.ranks.leads:
            save_checkpoint(self.job.folder.checkpoint("best"), self._weights())
        return scores

    def _sample(self) -> str:
        cast = self.corpus.cast(self.job.config.loss.ignore_roles)
        with self.module.scored_weights():
            return LanguageModel(self.module.model, self.corpus.tokenizer, cast).generate(max_new_tokens=64, seed=0)

    def _weights(self) -> dict[str, Any]:
        with self.module.scored_weights():
            return {"tally": asdict(self.state), "model": self.module.model.state_dict()}

    def _save_last(self, trainer: Trainer) -> None:
        # An update can ruin the weights one step before the loss shows it.
        largest = [weight.detach().abs().max() for weight in self.module.optimizer.weights if weight.numel()]
        self._require_finite(float(torch.stack(largest).max()), self.state.step)
        attached = self.attachments.checkpoint(trainer, self.module) if self.attachments.callbacks else None
        if self.ranks.leads:
            weights = self._weights()
            rest = {"optimizer": self.module.optimizer.state_dict(), "scaler": trainer.precision_plugin.state_dict()}
            if average := self.module.average.aside:
                rest["unaveraged"] = {name: self.module.model.get_parameter(name).detach() for name in average}
            if attached:
                rest["attachments"] = require_storable(attached, "A callback's state")
            save_checkpoint(self.job.folder.checkpoint("last"), weights | rest)
        self.ranks.wait_for_all()
        self.saved_step = self.state.step
        self.last_save = time.perf_counter()


def _finite(row: dict[str, float]) -> dict[str, float]:
    """JSON has no infinity, and fp16 overflows now and then."""
    return {name: value for name, value in row.items() if math.isfinite(value)}
