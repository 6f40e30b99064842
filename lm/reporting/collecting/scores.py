"""What a report's verdicts are about, and each run's value of it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lm.errors import UserError, require
from lm.files import file_digest
from lm.plugins.catalog import Definition
from lm.plugins.snapshot import read_plugin
from lm.source import digest
from lm.storage import metrics
from lm.storage.folder import BY_SOURCE, masking
from lm.storage.records import Measurement
from lm.storage.runs import StoredRun, shared_scores
from lm.storage.sweep_record import Question


@dataclass(frozen=True)
class Score:
    """The score that a report compares: a measure, or else the bits per byte without any masked tokens."""

    metric: str
    trained: bool  # some run leaves tokens out of its loss
    masks_differ: bool
    measure: str | None = None
    better: str = "lower"
    plugin: str | None = None  # that has the measure
    flaw: str = ""  # why it can give no verdict and no winner

    @property
    def sign(self) -> int:
        """A score or a difference, multiplied by this, is better when it is lower."""
        return -1 if self.better == "higher" else 1

    @property
    def gain(self) -> str:
        """The sign of a difference that helps."""
        return "positive" if self.better == "higher" else "negative"

    @property
    def name(self) -> str:
        return self.measure or ("val_bpb_trained" if self.trained else "val_bpb")

    @property
    def is_in_bits(self) -> bool:
        """Whether its unit is bits per byte, as that of the default margin and of a search's error is."""
        return self.name.startswith("val_bpb")

    @property
    def tokens(self) -> str:
        """Which tokens the bits per byte are on, unless they are on all."""
        if self.masks_differ:
            return "on the tokens that all arms train on"
        return "on the trained tokens" if self.trained else ""

    @property
    def unit(self) -> str:
        return self.measure or f"bits per byte {self.tokens}".strip()


def score_runs(runs: Sequence[StoredRun], question: Question) -> Score:
    """Give each run its value of the score that the question asks about."""
    for text in {run.text for run in runs}:
        _score_shared_tokens([run for run in runs if run.text == text], question.metric)
    trained = any(masking(run.config) or (run.result and run.result.masked) for run in runs)
    score = Score(question.metric, trained, any(run.masks_less for run in runs))
    if not (name := question.score) or name == "val_bpb":
        require(question.better != "higher", "ablation.better", "higher", "lower, unless ablation.score is a measure")
        return score

    if any(BY_SOURCE + name in run.measures for run in runs):
        name = BY_SOURCE + name
    is_source = name.startswith(BY_SOURCE)
    found = {run: run.measures[name] for run in sorted(runs, key=lambda run: run.created) if name in run.measures}
    latest = [Measurement(0, better="lower"), *found.values()][-1]
    better = question.better or ("lower" if is_source else latest.better)
    flaw = _flaw(found, better)
    score = replace(score, measure=name, better=better or "lower", plugin=latest.plugin, flaw=flaw)
    # A confirmation keeps the measure that it began with.
    versions = latest.version if question.confirmation else _present_version(name, latest), latest.lm_version
    for run in runs:
        own = found.get(run)
        is_comparable = own and (own.version, own.lm_version) == versions and not (is_source and run.masks_less)
        run.score = own if is_comparable else None
        run.score_columns = [name]
        if run.score and run.curve and score.metric == "best":
            run.score = Measurement(score.sign * min(score.sign * value for _, value in run.curve))
    return score if any(run.curve for run in runs) else replace(score, metric="final")


def _flaw(found: dict[StoredRun, Measurement], better: str | None) -> str:
    examples = {(run.manifest.val_fingerprint, *measured.speakers) for run, measured in found.items()}
    if len(examples) > len({run.manifest.val_fingerprint for run in found}):
        return "the arms mask different speakers, so they were judged on different replies"
    return "" if better else "say whether higher or lower is better, with ablation.better or --better"


def measure_version(own: Definition | None, files: Sequence[str]) -> str:
    """Return a digest of the user's code for a measure, and of the files that it reads."""
    return digest([own and own.fingerprint, [file_digest(path) for path in map(Path, files) if path.is_file()]])


def _present_version(name: str, latest: Measurement) -> str | None:
    """Return the measure's version now, so that values from before an edit do not count. Its code is not run."""
    with suppress(UserError):
        if latest.plugin and name in (code := read_plugin(latest.plugin)).main.text:
            return measure_version(Definition("metric", name, code), latest.files)
    return latest.version


def _score_shared_tokens(runs: Sequence[StoredRun], metric: str) -> None:
    """Score the runs of one text in bits per byte, without the tokens that any of them masks."""
    left_out = frozenset().union(*(masking(run.config) for run in runs))
    recorded = {
        run: {tuple(mask) for part in run.result.val_parts for mask in part.masks} for run in runs if run.result
    }
    in_the_text = left_out & set().union(*recorded.values())
    for run in runs:
        own = masking(run.config)
        run.masks_less = own != left_out
        # A tokenizer that lacks another arm's symbol has split it into several tokens, which cannot be left out.
        if run.result and (own == left_out or in_the_text <= recorded[run]):
            run.scores = shared_scores(run.result, own, left_out)
            run.score = run.scores and Measurement(getattr(run.scores, metric))
            # In a confirmation, each seed has its own text, so the seed variance includes that of the text.
            if run.score and own == left_out and not run.in_confirmation and (blocks := run.result.val_blocks):
                run.score = Measurement(run.score.value, blocks.bytes, blocks.shares_of_score(metric))
        if own == left_out and (run.score or run.lost):  # What it logged is on the tokens that it trains on itself.
            run.score_columns = [metrics.VAL_BPB_TRAINED, metrics.VAL_BPB]
