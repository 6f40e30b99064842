"""Scoring all the runs of one validation text on the same tokens: those that every one of them trains on."""

from collections.abc import Sequence
from dataclasses import replace

from lm.reporting.collecting.stored_runs import StoredRun
from lm.runs.folder import Result, Scores, masking

Masks = frozenset[tuple[str, str]]


def shared_scores(result: Result, own: Masks, left_out: Masks) -> Scores | None:
    """Of a run that masked `own`, without the tokens that any arm masks. None where it has no such score."""
    if own == left_out and (result.masked or not left_out):
        return result.scores()
    return result.scores_without(left_out)


def on_shared_tokens(runs: Sequence[StoredRun]) -> dict[StoredRun, StoredRun]:
    """Each run, and the same with the scores that it is compared by."""
    scored = {}
    for text in {run.text for run in runs}:
        rivals = [run for run in runs if run.text == text]
        left_out = frozenset().union(*(masking(run.config) for run in rivals))
        in_the_text = left_out & frozenset().union(*(_recorded_masks(run.result) for run in rivals if run.result))
        for run in rivals:
            own = masking(run.config)
            scores = None
            # A tokenizer that lacks another arm's symbol has cut it into pieces, which cannot be left out.
            if run.result and (own == left_out or in_the_text <= _recorded_masks(run.result)):
                scores = shared_scores(run.result, own, left_out)
            scored[run] = replace(run, scores=scores, masks_less=own != left_out)
    return scored


def _recorded_masks(result: Result) -> Masks:
    return frozenset((kind, name) for part in result.val_parts for kind, name in part.masks)
