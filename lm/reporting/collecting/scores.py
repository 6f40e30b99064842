"""What a report's verdicts are about, and each run's value of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lm.reporting.collecting.stored_runs import StoredRun, shared_scores
from lm.storage import metrics
from lm.storage.folder import masking
from lm.storage.records import Measurement
from lm.storage.sweep_record import Question


@dataclass(frozen=True)
class Score:
    """The score that a report compares: the final or the best bits per byte, without any masked tokens."""

    metric: str
    trained: bool  # some run leaves tokens out of its loss
    masks_differ: bool

    @property
    def name(self) -> str:
        return "val_bpb_trained" if self.trained else "val_bpb"

    @property
    def tokens(self) -> str:
        """Which tokens the bits per byte are on, unless they are on all."""
        if self.masks_differ:
            return "on the tokens that all arms train on"
        return "on the trained tokens" if self.trained else ""

    @property
    def unit(self) -> str:
        return f"bits per byte {self.tokens}".strip()


def score_runs(runs: Sequence[StoredRun], question: Question) -> tuple[Score, dict[StoredRun, StoredRun]]:
    """Return the score, and map each run to the same run with its value."""
    scored = {}
    for text in {run.text for run in runs}:
        scored |= _on_shared_tokens([run for run in runs if run.text == text], question.metric)
    trained = any(masking(run.config) or (run.result and run.result.masked) for run in runs)
    return Score(question.metric, trained, any(run.masks_less for run in scored.values())), scored


def _on_shared_tokens(runs: Sequence[StoredRun], metric: str) -> dict[StoredRun, StoredRun]:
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
        curve = []
        if not masks_less and (score or run.lost):  # What a run logged is on the tokens that it trains on itself.
            curve = run.logged(metrics.VAL_BPB_TRAINED) or run.logged(metrics.VAL_BPB)
        scored[run] = replace(run, scores=scores, score=score, curve=curve, masks_less=masks_less)
    return scored
