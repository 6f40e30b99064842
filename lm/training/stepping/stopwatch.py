"""Timing a job's training steps and its validation."""

import math
from dataclasses import replace
from time import perf_counter as clock
from typing import Any

from lightning.pytorch import Callback, Trainer

from lm.inference.scoring import losses_by_token, windows
from lm.training.job import Job, planned_corpus, training_batches
from lm.training.machine.hardware import synchronize, tune_process
from lm.training.machine.ranks import Ranks
from lm.training.starting_model import starting_model
from lm.training.stepping.module import TrainingModule
from lm.training.stepping.trainer import run_steps, with_advice
from lm.training.stepping.validation import windows_at_once

LAP_SECONDS = 0.25
ENDLESS = 10**9


class Stopwatch(Callback):
    """One job's real training loop, run a lap at a time. It keeps nothing."""

    def __init__(self, job: Job, threads: int) -> None:
        self.job = job
        self.threads = job.config.hardware.threads or threads
        self.corpus = planned_corpus(job)
        self.batches = training_batches(job.config, self.corpus)
        model = starting_model(job, self.corpus.tokenizer, warm=False)
        self.module = TrainingModule(model, replace(job, steps=ENDLESS))
        self.lap_steps = 2
        self.lap_steps = math.ceil(LAP_SECONDS / self.lap())  # this first lap compiles, and fills the caches

    def lap(self) -> float:
        """Seconds for one step. A lap's first step follows another job's, and is not counted."""
        self.first = self.module.steps_done + 1
        self.began = 0.0
        tune_process(self.threads)
        with with_advice(self.job):
            run_steps(self.module, self.batches, self, Ranks())
        self.module.loss_terms.clear()
        return self.seconds / self.lap_steps

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.module.steps_done == self.first and not self.began:
            synchronize(self.job.hardware.device)
            self.began = clock()
        if self.module.steps_done == self.first + self.lap_steps:
            synchronize(self.job.hardware.device)
            self.seconds = clock() - self.began
            trainer.should_stop = True

    def validation_seconds(self) -> float:
        config = self.job.config
        model = self.module.model.to(self.job.hardware.device)
        every_window = windows(len(self.corpus.val), config.model.max_length)
        sample = every_window[: windows_at_once(self.job)]
        began = clock()
        losses_by_token(model, self.corpus.val, sample, len(sample))
        return (clock() - began) * len(every_window) / len(sample) / config.hardware.ranks
