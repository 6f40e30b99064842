"""What a report's verdicts are about, and each run's value of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lm.errors import require
from lm.storage import metrics
from lm.storage.folder import BY_SOURCE, masking
from lm.storage.records import Measurement
from lm.storage.runs import StoredRun, shared_scores
from lm.storage.sweep_record import Question

Scored = dict[StoredRun, StoredRun]  # each run, and the same run with its score


@dataclass(frozen=True)
class Score:
    """The score that a report compares: a measure, or else the bits per byte without any masked tokens."""

    metric: str
    trained: bool  # some run leaves tokens out of its loss
    masks_differ: bool
    measure: str | None = None
    direction: str | None = "lower"  # None where neither the measure nor the user has said which is better
    plugin: str | None = None  # that has the measure

    @property
    def better(self) -> str:
        return self.direction or "lower"

    @property
    def sign(self) -> int:
        """A score or a difference times this is a loss, of which less is better."""
        return -1 if self.better == "higher" else 1

    @property
    def gain(self) -> str:
        """The sign of a difference that helps."""
        return "positive" if self.better == "higher" else "negative"

    @property
    def name(self) -> str:
        return self.measure or ("val_bpb_trained" if self.trained else "val_bpb")

    @property
    def tokens(self) -> str:
        """Which tokens the bits per byte are on, unless they are on all."""
        if self.masks_differ:
            return "on the tokens that all arms train on"
        return "on the trained tokens" if self.trained else ""

    @property
    def unit(self) -> str:
        return self.measure or f"bits per byte {self.tokens}".strip()


def score_runs(runs: Sequence[StoredRun], question: Question) -> tuple[Score, Scored]:
    """Return the score, and map each run to the same run with its value."""
    scored = {}
    for text in {run.text for run in runs}:
        scored |= _on_shared_tokens([run for run in runs if run.text == text], question.metric)
    trained = any(masking(run.config) or (run.result and run.result.masked) for run in runs)
    score = Score(question.metric, trained, any(run.masks_less for run in scored.values()))
    if question.score in (None, "val_bpb"):
        require(question.better != "higher", "ablation.better", "higher", "lower for bits per byte. Name a score")
        return score, scored
    return _by_measure(score, str(question.score), question.better, scored)


def _by_measure(score: Score, name: str, direction: str | None, runs: Scored) -> tuple[Score, Scored]:
    if any(BY_SOURCE + name in run.measures for run in runs):
        name = BY_SOURCE + name
    is_source = name.startswith(BY_SOURCE)
    # Only one version of the measure counts: that of the newest run.
    having = sorted((run for run in runs if name in run.measures), key=lambda run: run.created)
    latest = having[-1].measures[name] if having else Measurement(0)
    direction = direction or ("lower" if is_source else latest.better)
    score = replace(score, measure=name, direction=direction, plugin=latest.plugin)
    scored = {}
    for run, same in runs.items():
        found = run.measures.get(name)
        if not found or found.version != latest.version or (is_source and same.masks_less):
            found = None
        elif score.metric == "best" and (curve := run.logged(name)):
            found = Measurement(score.sign * min(score.sign * value for _, value in curve))
        scored[run] = replace(same, score=found, score_columns=[name])
    return score if any(run.curve for run in scored.values()) else replace(score, metric="final"), scored


def _on_shared_tokens(runs: Sequence[StoredRun], metric: str) -> Scored:
    """Score the runs of one text without the tokens that any of them masks."""
    left_out = frozenset().union(*(masking(run.config) for run in runs))
    recorded = {
        run: {tuple(mask) for part in run.result.val_parts for mask in part.masks} for run in runs if run.result
    }
    in_the_text = left_out & set().union(*recorded.values())
    scored = {}
    for run in runs:
        own = masking(run.config)
        masks_less = own != left_out
        scores = None
        # A tokenizer that lacks another arm's symbol has cut it into pieces, which cannot be left out.
        if run.result and (not masks_less or in_the_text <= recorded[run]):
            scores = shared_scores(run.result, own, left_out)
        score = Measurement(getattr(scores, metric)) if scores else None
        if score and run.result and (blocks := run.result.val_blocks) and not masks_less:
            score = replace(score, sizes=blocks.bytes, shares=blocks.shares_of_score(metric))
        # What a run logged is on the tokens that it trains on itself.
        columns = [metrics.VAL_BPB_TRAINED, metrics.VAL_BPB] if not masks_less and (score or run.lost) else []
        scored[run] = replace(run, scores=scores, score=score, score_columns=columns, masks_less=masks_less)
    return scored
