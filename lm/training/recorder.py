"""What happens between optimizer steps: logging, validation, checkpoints and stopping."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lm.console import progress, say
from lm.data.corpus import Corpus
from lm.errors import Diverged, Stopped
from lm.inference.language_model import LanguageModel
from lm.runs import metrics
from lm.runs.checkpoint import Tally, save_checkpoint
from lm.training.hardware import peak_memory_bytes
from lm.training.job import Job
from lm.training.module import TrainingModule, micro_batch_size, micro_batches_per_step
from lm.training.ranks import Ranks
from lm.training.signals import StopRequest, handling_stops
from lm.training.validation import max_attention_logit, validate
from lm.training.wandb_mirror import Mirror


class Recorder(Callback):
    def __init__(
        self, job: Job, module: TrainingModule, corpus: Corpus, tally: Tally, ranks: Ranks, mirror: Mirror
    ) -> None:
        self.job, self.module, self.corpus = job, module, corpus
        self.tally, self.ranks, self.mirror = tally, ranks, mirror
        self.stop_request, self.cleanup = StopRequest(), ExitStack()
        self.show_progress: Callable[..., None] = lambda *_: None
        self.last_row = tally.step, tally.train_seconds
        self.status = ""

    def on_train_start(self, *_: Any) -> None:
        # Lightning has set its handlers by now, and they would stop in the middle of a step.
        self.cleanup.enter_context(handling_stops(self.stop_request))
        if self.ranks.leads:
            self.show_progress = self.cleanup.enter_context(progress("Training", self.job.steps, self.tally.step))
        self.last_save = self.step_began = time.perf_counter()

    def on_train_end(self, *_: Any) -> None:
        self.cleanup.close()
        if number := self.ranks.max([self.stop_request.signal_number])[0]:  # it came during the last validation
            raise Stopped(int(number))

    def on_exception(self, trainer: Trainer, module: object, exception: BaseException) -> None:
        self.cleanup.close()
        if self.stop_request.signal_number and isinstance(exception, RuntimeError):  # Ctrl-C kills the compiler too
            raise Stopped(self.stop_request.signal_number) from exception

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, train = self.module.steps_done, self.job.config.train
        if step == self.tally.step:
            return  # still accumulating
        self.tally.step = step
        overdue = time.perf_counter() - self.last_save > 60 * train.save_minutes
        stop_signal, save_now = self.ranks.max([self.stop_request.signal_number, overdue])
        validates = step % self.job.eval_every == 0 or step == self.job.steps
        logs = validates or step % train.log_every == 0 or step == 1
        saves = validates or stop_signal or save_now or (train.save_every and step % train.save_every == 0)

        row = self._read_losses() if logs or saves else {}
        self.tally.train_seconds += time.perf_counter() - self.step_began
        if logs:
            self._log(row, validates)
        if saves:
            self._save_last(trainer)
        if stop_signal:
            saved = f"Stopped and saved at step {step} of {self.job.steps}. Repeat the command to go on."
            raise Stopped(int(stop_signal), saved)
        self.show_progress(step, f"step {step}/{self.job.steps}  {self.status}")
        self.step_began = time.perf_counter()

    def _read_losses(self) -> dict[str, float]:
        """Check every step since the last call, and return the latest. Only here does the host wait for a GPU."""
        parts = micro_batches_per_step(self.job.config, self.job.hardware.device)
        ours = torch.stack(self.module.loss_terms).view(-1, parts, 2).mean(1) / self.ranks.count
        self.module.loss_terms.clear()
        terms = self.ranks.sum(ours.flatten().tolist())
        for index, term in enumerate(terms):
            self._require_finite(term, self.tally.step - len(ours) + 1 + index // 2)
        return {metrics.TRAIN_LOSS: terms[-2], metrics.Z_TERM: terms[-1]}

    def _require_finite(self, value: float, step: int) -> None:
        if not math.isfinite(value):
            kept = self.job.folder.checkpoint("last")
            raise Diverged(
                f"Training diverged: the loss is not finite at step {step}. Lower optim.lr, raise optim.warmup, or try "
                f"model.qk_norm=true.{f' The last good checkpoint is {kept}.' if kept.exists() else ''}",
                step,
            )

    def _log(self, losses: dict[str, float], validates: bool) -> None:
        row = {metrics.STEP: self.tally.step, **losses, **self._measure()}
        self.status = f"loss {row[metrics.TRAIN_LOSS]:.3f}  {row[metrics.TOKENS_PER_SECOND]:,.0f} tokens/s"
        if validates:
            row |= self._validate()
        if self.ranks.leads:
            row = {name: value for name, value in row.items() if math.isfinite(value)}  # fp16 overflows now and then
            self.job.folder.append_metrics(row)
            self.mirror.log(row, self._sample() if validates and self.job.config.wandb.samples else None)

    def _measure(self) -> dict[str, float]:
        job, tally, groups = self.job, self.tally, self.module.optimizer.param_groups
        (step, seconds), self.last_row = self.last_row, (tally.step, tally.train_seconds)
        speed = (tally.step - step) * job.config.tokens_per_step / (tally.train_seconds - seconds)
        tally.peak_memory_bytes = max(tally.peak_memory_bytes, peak_memory_bytes(job.hardware.device))
        row = {
            metrics.TOKENS: tally.step * job.config.tokens_per_step,
            metrics.SECONDS: tally.train_seconds,
            metrics.GRAD_NORM: float(self.module.grad_norm),
            metrics.LEARNING_RATE: groups[0]["lr"],
            metrics.ADAMW_LEARNING_RATE: groups[-1]["lr"],
            metrics.TOKENS_PER_SECOND: speed,
            metrics.PEAK_MEMORY: tally.peak_memory_bytes / 2**20,
        }
        if peak_flops := job.hardware.peak_flops:
            row[metrics.MFU] = speed * job.flops_per_token / (peak_flops * self.ranks.count)
        return row

    def _validate(self) -> dict[str, float]:
        model, tally, began = self.module.model, self.tally, time.perf_counter()
        score = validate(model, self.corpus, micro_batch_size(self.job.config, self.job.hardware.device), self.ranks)
        self._require_finite(score.nats, tally.step)
        attention_logit = max_attention_logit(model, self.corpus.val)
        tally.val_seconds += time.perf_counter() - began
        improved, tally.best_val_bpb = (
            score.bits_per_byte < tally.best_val_bpb,
            min(tally.best_val_bpb, score.bits_per_byte),
        )
        if self.ranks.leads:
            say(
                f"step {tally.step}/{self.job.steps}  {self.status}  validation {score.bits_per_byte:.4f} bits per byte"
            )
            if improved:
                save_checkpoint(self.job.folder.checkpoint("best"), self._weights())
        return {
            metrics.VAL_LOSS: score.loss,
            metrics.VAL_PERPLEXITY: score.perplexity,
            metrics.VAL_BPB: score.bits_per_byte,
            metrics.MAX_ATTENTION_LOGIT: attention_logit,
        }

    def _sample(self) -> str:
        return LanguageModel(self.module.model, self.corpus.tokenizer).generate(max_new_tokens=64, seed=0)

    def _weights(self) -> dict[str, Any]:
        return {"tally": asdict(self.tally), "model": self.module.model.state_dict()}

    def _save_last(self, trainer: Trainer) -> None:
        # An update can ruin the weights one step before the loss shows it.
        largest = torch.stack([weight.detach().abs().max() for weight in self.module.parameters()]).max()
        self._require_finite(float(largest), self.tally.step)
        if self.ranks.leads:
            rest = {"optimizer": self.module.optimizer.state_dict(), "scaler": trainer.precision_plugin.state_dict()}
            save_checkpoint(self.job.folder.checkpoint("last"), self._weights() | rest)
        self.ranks.wait_for_all()
        self.last_save = time.perf_counter()
