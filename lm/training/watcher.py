"""How whoever started a job follows it, and stops it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext


class Watcher:
    """This one sees nothing and never stops a job."""

    stop_signal = 0  # once it is set, the job saves at the end of its step and stops

    def stepping(self, first_step: int) -> AbstractContextManager[object]:
        """Entered around the steps."""
        return nullcontext()

    def logged(self, row: Mapping[str, float]) -> None:
        """A row of metrics.jsonl."""

    def stepped(self, step: int) -> None:
        pass
