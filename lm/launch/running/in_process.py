"""The process that trains. It sets itself up, shows its progress, and after a signal stops where nothing is lost."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from lm.console import progress, say
from lm.launch.running.processes import StopRequest, handling_stops
from lm.launch.running.progress import bits_per_byte
from lm.ops.devices import usable_cores
from lm.storage import metrics
from lm.training.fit import fit
from lm.training.hardware import check_launch, current_ranks, resolve_hardware, tune_process
from lm.training.job import Job
from lm.training.recorder import Watcher


def train_here(job: Job, cores: int | None = None) -> None:
    """`cores` is this job's share of the cores, if several jobs run side by side."""
    ranks = current_ranks()
    wanted = job.config.hardware
    check_launch(wanted)
    # The job may have been planned on another machine, so its hardware is looked up again.
    kind = "gpu" if job.device == "cuda" else job.device
    job = replace(job, hardware=resolve_hardware(replace(wanted, device=kind, precision=job.hardware.precision)))
    tune_process(wanted.threads or max(1, (cores or usable_cores()) // wanted.devices))
    fit(job, ranks, _Terminal(job.steps, ranks.leads))


class _Terminal(Watcher):
    def __init__(self, steps: int, shows: bool) -> None:
        self.steps = steps
        self.shows = shows
        self.status = ""
        self.request = StopRequest()
        self.update: Callable[..., None] | None = None

    @property
    def stop_signal(self) -> int:  # type: ignore[override]
        return self.request.signal_number

    @contextmanager
    def stepping(self, first_step: int) -> Iterator[None]:
        if first_step and self.shows:
            say(f"Resuming from step {first_step}.")
        bar = progress("Training", self.steps, first_step) if self.shows else nullcontext()
        with handling_stops(self.request), bar as self.update:
            yield

    def logged(self, row: Mapping[str, float]) -> None:
        # Step 0 has no speed, and a step whose targets are all masked has no loss.
        forms = {metrics.TRAIN_LOSS: "  loss {:.3f}", metrics.TOKENS_PER_SECOND: "  {:,.0f} tokens/s"}
        self.status = "".join(form.format(row[name]) for name, form in forms.items() if name in row)
        if metrics.VAL_BPB in row:
            score = bits_per_byte(metrics.score(row), metrics.VAL_BPB_TRAINED in row)
            say(f"step {row[metrics.STEP]}/{self.steps}{self.status}  validation {score}")

    def stepped(self, step: int) -> None:
        if self.update:
            self.update(step, f"step {step}/{self.steps}{self.status}")
