"""The one reader of runs, for reports and for `lm runs`. It needs neither torch nor the statistics."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from lm.keys import AUTO, hashable, is_option_of, owner, within
from lm.schema import BUDGET_KEYS, Settings, settings_of
from lm.storage import metrics
from lm.storage.folder import BY_SOURCE, DAMAGE, RunFolder, run_folders
from lm.storage.identity import acting_callbacks, arm_settings, code_marks
from lm.storage.records import Failure, Manifest, Measurement, Result, Scores
from lm.storage.sweep_record import Timing

BLOW_UP = 1.25  # A run has diverged if its loss is this many times that of guessing at random.
WORST_OVERFIT = 4  # Up to this many times, a run that still fits its training text has only overfitted.
LARGEST_VOCABULARY = 2**20
SWITCHES = "ideas", "callbacks"  # each of these is on or off, and has options
Masks = frozenset[tuple[str, str]]
Curve = Sequence[tuple[float, float]]  # tokens, and the value then


def is_switch(key: str) -> bool:
    return within(key, *SWITCHES) and key == owner(key)


@dataclass(eq=False)
class StoredRun:
    """A run's folder, read into memory."""

    name: str  # its path, relative to the report's folder
    path: Path
    settings: Settings  # as they are stored
    config: dict[str, Any]  # the same, hashable
    manifest: Manifest
    created: datetime
    result: Result | None
    failure: Failure | None  # never beside a result
    rate: float  # the learning rate; config has AUTO in its place where lm chose it
    fitted: dict[str, Any]  # the settings that follow the passes; config has AUTO for these too
    # A report fills in the rest, which depends on the sweep and on the other runs.
    timing: Timing | None = None
    score: Measurement | None = None  # what the report compares, if it has that
    score_columns: Sequence[str] = ()  # of metrics.jsonl; the first that it logged is the curve of that score
    scores: Scores | None = None  # on the tokens that all arms train on, if it has any
    masks_less: bool = False  # than the arms together, so its curves are on other tokens than its scores
    in_confirmation: bool = False  # where each seed has a text of its own, and only pairs of runs compare

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path)

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def diverged(self) -> bool:
        return self.failure is not None and self.failure.diverged

    @property
    def crashed(self) -> bool:
        return self.failure is not None and self.failure.crashed

    @property
    def lost(self) -> bool:
        """Tell whether it diverged or crashed. Then it has no score, which counts against its arm."""
        return self.diverged or self.crashed

    @property
    def ended(self) -> bool:
        return self.result is not None or self.lost

    @property
    def text(self) -> str:
        return "fresh parts" if self.in_confirmation else self.manifest.val_fingerprint

    @cached_property
    def code(self) -> dict[str, str]:
        return code_marks(self.manifest.definitions, self.config)

    @property
    def budget(self) -> tuple[str, Any]:
        given = [(key, self.config[key]) for key in BUDGET_KEYS if self.config[key] is not None]
        return given[-1] if given else (BUDGET_KEYS[0], self.steps)

    @property
    def steps(self) -> int:
        """What the budget came to, even if the run ended sooner."""
        return self.manifest.steps or self.config["train.steps"] or (self.result.steps if self.result else 0)

    @property
    def borrowed_tokenizer(self) -> str | None:
        return self.config["tokenizer.path"] or self.config["train.init_from"]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The settings that make it the arm it is."""
        apart = ["seed", "data.hold_out_by", "model.published"]  # the last two count through the text and the start
        if self.in_confirmation:
            apart.append("data.fresh_part")
        if not self.borrowed_tokenizer:
            apart.append("tokenizer.add_roles")  # a new tokenizer has them all
        settings = {key: value for key, value in arm_settings(self.config).items() if key not in apart}
        return settings | dict.fromkeys(acting_callbacks(self.config), True)

    def signature(self, axes: Collection[str] = ()) -> frozenset[tuple[str, Any]]:
        """This is equal for the runs of one arm. A key that is absent is at its default, like one that is None."""
        chosen = self.identity | {key: self.config[key] for key in axes if key in self.config}
        return frozenset((key, value) for key, value in chosen.items() if value is not None)

    def uses(self, key: str) -> bool:
        """False for an option of an idea, a callback or an optimizer that it does not have."""
        if is_option_of(key, *SWITCHES):
            return bool(self.setting(owner(key)))
        return key in self.config or not within(key, "optim.options")

    def setting(self, key: str) -> Any:
        """An idea or a callback is a setting too: true where it is on."""
        return self.config.get(key, f"{key}._target_" in self.config if is_switch(key) else None)

    def value(self, key: str) -> Any:
        """Like `setting`, but for a setting that lm chose, this gives the chosen value in place of AUTO."""
        return self.fitted.get(key, self.setting(key))

    @property
    def what_happened(self) -> str:
        """Say how it ended, unless it simply finished."""
        if self.result:
            return f"stopped early, at step {self.result.steps}" if self.result.stopped_early else ""
        return str(self.failure or "unfinished")

    @cached_property
    def measures(self) -> dict[str, Measurement]:
        """The last value of each number that a callback logged, each source's score, and the stored measures."""
        if not self.result:
            return {}
        rows = self.rows if any(within(key, *SWITCHES) for key in self.config) else ()
        values = {name: value for row in rows for name, value in row.items() if not metrics.is_lms(name)}
        values |= {BY_SOURCE + source: value for source, value in self.result.val_bpb_by_source.items()}
        return {name: Measurement(value) for name, value in values.items()} | self.folder.stored_measures()

    @cached_property
    def rows(self) -> list[dict[str, float]]:
        """Those of metrics.jsonl, or none if that is damaged."""
        with suppress(*DAMAGE):
            return self.folder.metrics()
        return []

    @cached_property
    def curve(self) -> Curve:
        return next(filter(None, map(self.logged, self.score_columns)), ())

    def logged(self, column: str) -> Curve:
        points = [(row.get(metrics.TOKENS, math.nan), row[column]) for row in self.rows if column in row]
        return [point for point in points if math.isfinite(sum(point))]

    @property
    def lacks_its_curve(self) -> bool:
        return self.result is not None and not (self.rows and metrics.VAL_BPB in self.rows[-1])


def read_runs(folder: Path) -> tuple[list[StoredRun], dict[str, str]]:
    """Return the runs, oldest first, and what is wrong with each folder that cannot be read."""
    runs = []
    damaged = {}
    for path in run_folders(folder):
        name = path.relative_to(folder).as_posix()
        try:
            runs.append(read_run(RunFolder(path), name))
        except DAMAGE as error:
            damaged[name] = " ".join(str(error).split())
    return sorted(runs, key=lambda run: (run.created, run.name)), damaged


def read_run(folder: RunFolder, name: str = "") -> StoredRun:
    settings = settings_of(folder.config())
    config: dict[str, Any] = {key: hashable(value) for key, value in settings.items()}
    manifest = folder.manifest()
    for index, change in enumerate(changes := manifest.resumed_with):
        if change["step"] == 0:  # A run that was tried again from the start owes nothing to the earlier attempts.
            conditions = {key: change[key] for key in ("code_hash", "hardware", "precision")}
            manifest = replace(manifest, **conditions, resumed_with=changes[index + 1 :])
    result, failure = folder.outcome()
    created = datetime.fromisoformat(manifest.created)
    fitted = {key: config[key] for key in manifest.automatic if key not in ("seed", "optim.lr")}
    run = StoredRun(
        name=name,
        path=folder.path,
        settings=settings,
        config=config | dict.fromkeys(fitted, AUTO),
        manifest=manifest,
        created=created.replace(tzinfo=created.tzinfo or UTC),
        result=result,
        failure=failure,
        rate=config["optim.lr"],
        fitted=fitted,
    )
    if result and (message := _blow_up(run, result)):
        return replace(run, result=None, failure=Failure(diverged=True, step=result.steps, message=message))
    return run


def _blow_up(run: StoredRun, result: Result) -> str | None:
    """Say why a finished run counts as diverged. Huge scores differ so widely that no test would tell them apart."""
    scores = result.scores()  # on masked tokens, a sound model does worse than guessing
    if not math.isfinite(result.val_bpb + scores.final):
        return "The final loss is not finite."
    guessing = math.log(LARGEST_VOCABULARY if run.borrowed_tokenizer else max(2, run.config["tokenizer.vocab_size"]))
    excess = max(scores.loss / guessing, scores.final / 8)
    if excess <= BLOW_UP:
        return None
    training = run.logged(metrics.TRAIN_LOSS)
    if excess < WORST_OVERFIT and training and training[-1][1] <= BLOW_UP * guessing:
        return None  # it still fits its training text
    return f"It blew up to {scores.final:.3g} bits per byte, which is worse than guessing at random."


def shared_scores(result: Result, own: Masks, left_out: Masks) -> Scores | None:
    """Score a run that masked `own` without the tokens that any arm masks. Return None if it has no such score."""
    if own == left_out and (result.masked or not left_out):
        return result.scores()
    return result.scores_without(left_out)
