"""A confirmation of a winner takes text that no other has used, and the next number, which sets how strict it is."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lm.config.sweep import Sweep
from lm.console import say
from lm.data.config import FRESH_PARTS
from lm.errors import UserError
from lm.files import user_path
from lm.keys import hashable
from lm.launch.planning.plan import Plan, derive
from lm.schema import settings_of
from lm.storage.folder import RunFolder
from lm.storage.identity import first_difference
from lm.storage.runs import StoredRun, read_runs
from lm.storage.sweep_record import CONFIRMING_SEEDS, read_sweep_record
from lm.training.job import Job

MOST_CONFIRMATIONS = FRESH_PARTS // CONFIRMING_SEEDS
HINT = "`lm report` on the folder of the tries writes confirm.yaml again."


def plan_confirmation(sweep: Sweep, make_plan: Callable[[Sweep], Plan]) -> Plan:
    """The same one finds its runs again. Any other, even of the same arms on other seeds, is the next."""
    _require_one_question(sweep)
    earlier = list(_confirmations(Path(sweep.run.root)))
    for number in range(1, MOST_CONFIRMATIONS + 1):
        plan = make_plan(_numbered(sweep, number))
        _require_same_code(plan)
        runs = [run for its_number, folder in earlier if its_number == number for run in read_runs(folder)[0]]
        if all(is_planned(run, plan) for run in runs if _shares_text(run, plan)):
            say(f"Confirmation {number} on this text. Each seed is scored on a part of the training text of its own.")
            return plan
    raise UserError(
        f"The {MOST_CONFIRMATIONS} confirmations in {sweep.run.root} have used up this text, so none is left that "
        "could judge another winner fairly. Try it on new text, with another data.path."
    )


def is_planned(run: StoredRun, plan: Plan) -> bool:
    def is_run(job: Job) -> bool:
        same_parts = (job.fingerprints, job.data_fingerprint) == (manifest.definitions, manifest.data_fingerprint)
        return same_parts and not first_difference(settings, job.settings)

    manifest = run.manifest
    settings = settings_of(RunFolder(run.path).config())
    return any(map(is_run, plan.jobs))


def _require_one_question(sweep: Sweep) -> None:
    arms = {spec.arm for spec in sweep.specs}
    is_pair = len(arms) == len(sweep.question.confirms) == 2 and len(sweep.specs) == 2 * CONFIRMING_SEEDS
    if not is_pair or sweep.question.ladder or sweep.tuned or any(spec.searched for spec in sweep.specs):
        raise UserError(
            f"ablation.confirms is for two arms on {CONFIRMING_SEEDS} seeds, with no ladder and nothing to tune. "
            f"Run the command as the report printed it. {HINT}"
        )
    if any(spec.config.data.fresh_part is not None for spec in sweep.specs):
        raise UserError("With ablation.confirms, lm chooses data.fresh_part. Leave it out.")


def _confirmations(root: Path) -> Iterator[tuple[int, Path]]:
    for file in root.glob("*/sweep.json"):
        with suppress(UserError, OSError):  # another folder's damage is no reason to stop
            if (record := read_sweep_record(file.parent)) and record.question.confirmation:
                yield record.question.confirmation, file.parent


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


def _require_same_code(plan: Plan) -> None:
    for path, job in zip(plan.sweep.question.confirms, plan.arms, strict=False):
        tried = RunFolder(user_path(path))
        if not tried.exists():
            raise UserError(f"ablation.confirms names {path}, which is not a run. {HINT}")
        before = tried.manifest().definitions
        for name in before | job.fingerprints:
            if before.get(name) != job.fingerprints.get(name):
                raise UserError(
                    f"The {name if ' ' in name else f'code of {name}'} is not what {path} was trained with, so this "
                    "would confirm something else. Put it back as it was, or repeat the sweep to try it as it is now."
                )


def _shares_text(run: StoredRun, plan: Plan) -> bool:
    """A text that has been edited or moved is still the same text."""
    paths = {hashable(job.config.data.path) for job in plan.arms}
    parts = {plan.planner.corpus(job.config).val_fingerprint for job in plan.jobs}
    return run.config["data.path"] in paths or run.manifest.val_fingerprint in parts
