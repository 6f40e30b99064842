"""From one comparison and its corrected p-value to a verdict, with the reason in words."""

import math
import textwrap
from dataclasses import dataclass, field, replace
from typing import Literal

from lm.reporting.statistics.contrasts import Contrast
from lm.reporting.statistics.t_test import ALPHA, seeds_needed
from lm.storage.sweep_record import SEED_LOOKS

# In bits per byte: about twice the standard deviation of a paired difference between seeds on model=tiny.
DEFAULT_MARGIN = 0.005

Verdict = Literal["helps", "hurts", "cannot tell"]
NEGLIGIBLE = "too small to matter"
DEPENDS = "depends"
UNSCORED = "runs lack a score on the tokens that all arms train on"
LONGEST_MESSAGE = 120  # of a crash, in a note


@dataclass(frozen=True)
class Effect(Contrast):
    """A contrast with its verdict."""

    note: str
    p_adjusted: float | None = None
    verdict: Verdict = "cannot tell"
    negligible: bool = False  # the whole interval lies within the margin
    seeds_needed: int | None = None
    settled: bool = False  # more seeds would not change the answer
    # By each factor at whose levels it both helps and hurts: the effect at each level.
    flips: dict[str, list["Effect"]] = field(default_factory=dict)
    may_flip: tuple[str, ...] = ()  # factors across which the sign seems to differ, short of a verdict

    @property
    def outcome(self) -> str:
        """What a reader is told: the verdict, unless that alone would mislead."""
        if self.flips:
            return DEPENDS
        return NEGLIGIBLE if self.negligible else self.verdict


def judge(contrast: Contrast, p_adjusted: float | None, comparisons: float, margin: float) -> Effect:
    """Gives a verdict by the t-test, and calls the effect negligible by an equivalence test against the margin.

    Its interval allows for so many `comparisons`, and so leaves out zero just where `p_adjusted` is below ALPHA.
    """
    found = replace(contrast.estimate, comparisons=comparisons)
    contrast = replace(contrast, estimate=found)
    if p_adjusted is not None:
        p_adjusted = max(p_adjusted, found.p_alone or 0)

    # Each piece of evidence names a side. A verdict needs a decisive one, and none for the other side.
    decisive: set[Verdict] = set()
    if p_adjusted is not None and p_adjusted < ALPHA:
        decisive.add("helps" if (found.difference or 0) < 0 else "hurts")
    evidence = set(decisive)
    lost: dict[Verdict, set[int]] = {"hurts": contrast.level_lost, "helps": contrast.baseline_lost}
    for side, seeds in lost.items():
        if seeds:
            evidence.add(side)
        if len(contrast.paired_seeds) > 1 and contrast.paired_seeds <= seeds:
            decisive.add(side)
    verdict: Verdict = decisive.pop() if decisive and len(evidence) == 1 else "cannot tell"

    measured = p_adjusted is not None and not any(lost.values())
    negligible = measured and max(abs(found.low or 0), abs(found.high or 0)) < margin
    futile = measured and _is_futile(contrast, margin)
    needed = None
    notes = [_losses_note(contrast)]
    if verdict == "cannot tell" and not evidence and not negligible:
        needed = seeds_needed(found, margin) if p_adjusted is not None and not futile else None
        notes.append(_why_undecided(contrast, needed, margin))
    if negligible:
        real = "" if verdict == "cannot tell" else f"it {verdict}, but "
        notes.append(real + ("no difference on any seed" if found.low == found.high == 0 else f"within ±{margin:g}"))
    # Where each seed lost a run on both sides, or there is no pair, there is nothing to sharpen.
    no_pairs = not found.seeds and not any(lost.values())
    crashed = any(loss.crash is not None for loss in contrast.level_losses + contrast.baseline_losses)
    settled = verdict != "cannot tell" or negligible or futile or no_pairs or crashed or bool(contrast.flaw)
    return Effect(
        **vars(contrast),
        p_adjusted=p_adjusted,
        verdict=verdict,
        negligible=negligible,
        seeds_needed=needed,
        note="; ".join(filter(None, notes)),
        settled=settled,
    )


def _is_futile(contrast: Contrast, margin: float) -> bool:
    """A futility rule: whether the timing and the text alone would hide the effect, wherever more seeds put it."""
    found = contrast.estimate
    from_seeds = found.sample.half_width(ALPHA) / math.sqrt(found.seeds) if found.sample else 0
    return found.systematic_half_width(ALPHA) > max(margin, abs(found.difference or 0) + from_seeds)


def _losses_note(contrast: Contrast) -> str:
    sides = {
        "it": [loss for loss in contrast.level_losses if not loss.shared],
        "the baseline": [loss for loss in contrast.baseline_losses if not loss.shared],
        "both": [loss for loss in contrast.level_losses + contrast.baseline_losses if loss.shared],
    }
    total = len(contrast.paired_seeds | {loss.seed for losses in sides.values() for loss in losses})
    parts = []
    for side, losses in sides.items():
        if not losses:
            continue
        ending = " or ".join(sorted({loss.ending for loss in losses}))
        crash = next((loss.crash for loss in losses if loss.crash), None)
        why = f" ({textwrap.shorten(crash, LONGEST_MESSAGE, placeholder=' …')})" if crash else ""
        parts.append(f"{side} {ending} on {len({loss.seed for loss in losses})} of {total} seeds{why}")
    if parts and contrast.estimate.seeds:
        parts.append("the difference covers only pairs that finished")
    return "; ".join(parts)


def _why_undecided(contrast: Contrast, needed: int | None, margin: float) -> str:
    found = contrast.estimate
    if not contrast.pairs:
        return "scored on different text" if contrast.other_text else "no two arms with results differ in this alone"
    if contrast.unscored and found.seeds < 2:
        return UNSCORED
    if found.seeds == 0:
        return "no seed finished on both sides"
    if found.seeds == 1:
        return "one seed never gives a verdict; run 3 or more"
    if not contrast.replicated:
        return "every seed gave the same scores, so they count as one"
    if contrast.flaw:
        return contrast.flaw
    if found.half_width == 0:
        return "no difference on any seed"
    if needed:
        return f"about {needed} seeds would tell, for a difference of {margin:g}"
    if found.systematic_half_width(ALPHA / found.analyses / found.comparisons) > max(
        margin, abs(found.difference or 0)
    ):
        cause = "the luck of the validation text"
        if found.timing_error > found.text_error.sd:
            cause = "an error in the timing"
        return f"{cause} could explain it, and more seeds would not change that"
    seeds = max(SEED_LOOKS[-1], 2 * found.seeds)
    return f"{seeds} seeds would tell, for a difference of {found.with_seeds(seeds).detectable_effect:.2g} or more"
