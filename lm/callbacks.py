"""Lightning callbacks of lm's own, for `_target_`."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import profiler

from lm.errors import require
from lm.files import write_text


class Profiler(Callback):
    """Profile `steps` steps after the first `skip`, into profile/ in the run's folder."""

    def __init__(self, skip: int = 3, steps: int = 5) -> None:
        require(skip >= 0, "skip", skip, "0 or more")
        require(steps > 0, "steps", steps, "above 0")
        self.first = skip
        self.steps = steps
        self.running: profiler.profile | None = None

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.first = min(trainer.global_step + self.first, trainer.max_steps - 1)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self.first and not self.running and trainer.is_global_zero:
            self.running = profiler.profile()
            self.running.start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == min(self.first + self.steps, trainer.max_steps):
            self.on_train_end(trainer)

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self.on_train_end(trainer)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        if finished := self.running:
            self.running = None
            finished.stop()
            folder = Path(trainer.default_root_dir, "profile")
            order = "self_cpu_time_total" if trainer.strategy.root_device.type == "cpu" else "self_device_time_total"
            write_text(folder / "summary.txt", finished.key_averages().table(sort_by=order, row_limit=30))
            finished.export_chrome_trace(str(folder / "trace.json"))
