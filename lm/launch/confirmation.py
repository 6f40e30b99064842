"""Planning a confirmation, which tests the best attempt again on fresh seeds and on text that no other has used.

The confirmations on one text are numbered, and a later one has a stricter test.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lm.config.sweep import Sweep
from lm.console import say
from lm.data.config import FRESH_PARTS
from lm.errors import UserError
from lm.keys import hashable
from lm.launch.planning.plan import Plan, derive
from lm.launch.planning.starts import require_same_code
from lm.storage.folder import RunFolder
from lm.storage.identity import first_difference
from lm.storage.runs import StoredRun, read_runs
from lm.storage.sweep_record import CONFIRMING_SEEDS, read_sweep_record

MOST_CONFIRMATIONS = FRESH_PARTS // CONFIRMING_SEEDS
HINT = "To write confirm.yaml again, run `lm report` on the sweep that it came from."


def plan_confirmation(sweep: Sweep, command: str, elsewhere: bool = False) -> Plan:
    """A repeated confirmation keeps its number. Any other gets the next one, even if only its seeds differ."""
    is_pair = len({spec.arm for spec in sweep.specs}) == len(sweep.question.confirms) == 2
    is_tuned = sweep.tuned or any(spec.searched for spec in sweep.specs)
    if not is_pair or len(sweep.specs) != 2 * CONFIRMING_SEEDS or sweep.question.ladder or is_tuned:
        raise UserError(
            f"A confirmation (ablation.confirms) has two arms on {CONFIRMING_SEEDS} seeds, with no ladder and nothing "
            f"to tune. Run the command exactly as the report printed it. {HINT}"
        )
    if any(spec.config.data.fresh_part is not None for spec in sweep.specs):
        raise UserError("In a confirmation (ablation.confirms), lm chooses data.fresh_part. Leave that key out.")
    earlier: dict[int, list[StoredRun]] = defaultdict(list)
    for file in Path(sweep.run.root).glob("*/sweep.json"):
        with suppress(UserError, OSError):  # Damage in another sweep's folder should not stop this one.
            if (record := read_sweep_record(file.parent)) and record.question.confirmation:
                earlier[record.question.confirmation] += read_runs(file.parent)[0]

    seeds = sorted({spec.config.seed for spec in sweep.specs})
    for number in range(1, MOST_CONFIRMATIONS + 1):
        used = (number - 1) * CONFIRMING_SEEDS
        in_its_folder = {"run.name": f"{sweep.run.name}_{number}"} if used else {}
        specs = []
        for spec in sweep.specs:
            # The text is meant to differ from the stored run's, so it must not be checked against that.
            spec = replace(spec, original=None).with_values({"data.path": spec.config.data.path, **in_its_folder})
            # Each seed has its own part of the text, so the seed variance includes the variance of the text.
            seed = spec.config.seed
            specs.append(
                derive(spec, "confirmation", {"seed": seed + used, "data.fresh_part": used + seeds.index(seed)})
            )
        plan = Plan(
            replace(sweep, specs=specs, question=replace(sweep.question, confirmation=number)), command, elsewhere
        )
        for path, job in zip(sweep.question.confirms, plan.arms, strict=False):
            if not (tried := RunFolder(Path(path))).exists():
                raise UserError(f"ablation.confirms names {path}, which is not a run. {HINT}")
            require_same_code(tried, job, tried.manifest().definitions | job.fingerprints)
        # A text that has been edited or moved is still the same text.
        paths = {hashable(job.config.data.path) for job in plan.arms}
        parts = {plan.planner.corpus(job.config).val_fingerprint for job in plan.jobs}
        runs = [run for run in earlier[number] if run.config["data.path"] in paths or run.text in parts]
        if all(is_planned(run, plan) for run in runs):
            say(f"This is confirmation {number} on this text. Each seed is scored on its own held-out part of it.")
            return plan
    raise UserError(
        f"The {MOST_CONFIRMATIONS} confirmations in {sweep.run.root} have used up this text, so no part of it is left "
        "for a fair test. Confirm the result on new text, with another data.path."
    )


def is_planned(run: StoredRun, plan: Plan) -> bool:
    """Whether the run is one of the plan's jobs. Their ids cannot tell, since a budget in minutes has no steps yet."""
    settings = run.settings
    parts = run.manifest.definitions, run.manifest.data_fingerprint
    alike = (job for job in plan.jobs if (job.fingerprints, job.data_fingerprint) == parts)
    return any(not first_difference(settings, job.settings) for job in alike)
