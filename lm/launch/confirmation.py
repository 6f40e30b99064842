"""A confirmation of a winner takes text that no other has used, and the next number, which sets how strict it is."""

from collections import defaultdict
from collections.abc import Callable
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
from lm.schema import settings_of
from lm.storage.folder import RunFolder
from lm.storage.identity import first_difference
from lm.storage.listing import one_run
from lm.storage.runs import StoredRun, read_runs
from lm.storage.sweep_record import CONFIRMING_SEEDS, read_sweep_record

MOST_CONFIRMATIONS = FRESH_PARTS // CONFIRMING_SEEDS
HINT = "`lm report` on the folder of the tries writes confirm.yaml again."


def plan_confirmation(sweep: Sweep, make_plan: Callable[[Sweep], Plan]) -> Plan:
    """The same one finds its runs again. Any other, even of the same arms on other seeds, is the next."""
    is_pair = len({spec.arm for spec in sweep.specs}) == len(sweep.question.confirms) == 2
    is_tuned = sweep.tuned or any(spec.searched for spec in sweep.specs)
    if not is_pair or len(sweep.specs) != 2 * CONFIRMING_SEEDS or sweep.question.ladder or is_tuned:
        raise UserError(
            f"ablation.confirms is for two arms on {CONFIRMING_SEEDS} seeds, with no ladder and nothing to tune. "
            f"Run the command as the report printed it. {HINT}"
        )
    if any(spec.config.data.fresh_part is not None for spec in sweep.specs):
        raise UserError("With ablation.confirms, lm chooses data.fresh_part. Leave it out.")
    earlier: dict[int, list[StoredRun]] = defaultdict(list)
    for file in Path(sweep.run.root).glob("*/sweep.json"):
        with suppress(UserError, OSError):  # another folder's damage is no reason to stop
            if (record := read_sweep_record(file.parent)) and record.question.confirmation:
                earlier[record.question.confirmation] += read_runs(file.parent)[0]

    for number in range(1, MOST_CONFIRMATIONS + 1):
        plan = make_plan(_numbered(sweep, number))
        for path, job in zip(sweep.question.confirms, plan.arms, strict=False):
            if not (tried := RunFolder(one_run(path))).exists():
                raise UserError(f"ablation.confirms names {path}, which is not a run. {HINT}")
            require_same_code(tried, job, tried.manifest().definitions | job.fingerprints)
        # A text that has been edited or moved is still the same text.
        paths = {hashable(job.config.data.path) for job in plan.arms}
        parts = {plan.planner.corpus(job.config).val_fingerprint for job in plan.jobs}
        runs = [run for run in earlier[number] if run.config["data.path"] in paths or run.text in parts]
        if all(is_planned(run, plan) for run in runs):
            say(f"Confirmation {number} on this text. Each seed is scored on a part of the training text of its own.")
            return plan
    raise UserError(
        f"The {MOST_CONFIRMATIONS} confirmations in {sweep.run.root} have used up this text, so none is left that "
        "could judge another winner fairly. Try it on new text, with another data.path."
    )


def is_planned(run: StoredRun, plan: Plan) -> bool:
    """A job's id would not do, since a budget of minutes has no steps yet."""
    settings = settings_of(RunFolder(run.path).config())
    parts = run.manifest.definitions, run.manifest.data_fingerprint
    alike = (job for job in plan.jobs if (job.fingerprints, job.data_fingerprint) == parts)
    return any(not first_difference(settings, job.settings) for job in alike)


def _numbered(sweep: Sweep, number: int) -> Sweep:
    """Each seed has a part of the text, so the variance between the seeds includes that of the text."""
    seeds = sorted({spec.config.seed for spec in sweep.specs})
    used = (number - 1) * CONFIRMING_SEEDS
    run = replace(sweep.run, name=f"{sweep.run.name}_{number}") if used else sweep.run
    specs = []
    for spec in sweep.specs:
        seed = spec.config.seed
        # Its tokens are meant to differ from those of the stored run.
        in_its_folder = replace(spec, original=None).with_config(replace(spec.config, run=run), "data.path")
        overrides = {"seed": seed + used, "data.fresh_part": used + seeds.index(seed)}
        specs.append(derive(in_its_folder, "confirmation", overrides))
    return replace(sweep, specs=specs, question=replace(sweep.question, confirmation=number))
