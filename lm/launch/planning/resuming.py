"""What must be as it was, for a stored run to be resumed or trained further."""

import shlex
from collections.abc import Sequence
from typing import Any

from lm.data.corpus import Corpus
from lm.errors import UserError
from lm.keys import as_typed
from lm.runs.folder import FILE, RunFolder
from lm.runs.identity import first_difference
from lm.runs.model_folder import find_model
from lm.runs.own_code import find_copy
from lm.schema import BUDGET_KEYS, Config, settings_of
from lm.training.job import OwnCode


def check_resume(run: RunFolder, config: Config, corpus: Corpus, own: OwnCode, may_change: Sequence[str] = ()) -> None:
    stored, wanted = (
        {k: v for k, v in settings_of(side).items() if k not in may_change} for side in (run.config(), config)
    )
    if key := first_difference(stored, wanted):
        raise UserError(
            f"{run.path} was started with {key}={_value(stored, key)}, and cannot go on with {_value(wanted, key)}. "
            "Leave that out, or start a new run from its weights with train.init_from."
        )
    manifest, fingerprints = run.manifest(), own.fingerprints(wanted)
    if manifest.data_fingerprint != corpus.fingerprint:
        raise UserError(f"The text is not the one {run.path} was started on. Restore it, or point data.path at a copy.")
    for key in sorted(manifest.definitions.keys() | fingerprints.keys(), key=lambda key: key.startswith(FILE)):
        if key.startswith(FILE):
            if manifest.definitions.get(key) not in (None, fingerprints.get(key)):  # lm 0.2 noted no files
                raise UserError(
                    f"The {key}, which your code reads, is not what {run.path} was started with. Restore it, or "
                    "start a new run from its weights with train.init_from."
                )
            continue
        definition = own.definitions.get(key)
        lms_own = definition and definition.built_in and _was_built_in(run, key)  # which may change, like all of lm
        if manifest.definitions.get(key) != fingerprints.get(key) and not lms_own:
            copy = definition and find_copy(run, definition.code.main.relative_path.as_posix())
            cure = (
                f"Go on with the run's own copy: plugins={shlex.quote(str(copy))}"
                if copy
                else "Use the plug-ins that it had."
            )
            raise UserError(
                f"The code of {key.removesuffix('._target_')} is not what {run.path} was started with. {cure}"
            )


def check_extension(run: RunFolder, config: Config, corpus: Corpus, own: OwnCode, steps: int | None) -> None:
    """`steps` is None while a budget in minutes has not been timed."""
    if run.status() != "finished":
        raise UserError(
            f"run.extend needs a finished run, and {run.path} is {run.status()}. Finish it with run.resume."
        )
    if not run.checkpoint("last").exists():
        raise UserError(
            f"{run.checkpoint('last')} is missing. Restore it, or start from the weights with train.init_from."
        )
    check_resume(run, config, corpus, own, may_change=BUDGET_KEYS)
    if steps is not None and steps <= (done := run.result().steps):
        raise UserError(
            f"{run.path} has had {done:,} steps, and this budget comes to {steps:,}. "
            f"The budget is for the whole run, so give a larger one, such as train.steps={2 * done}."
        )


def _value(settings: dict[str, Any], key: str) -> str:
    return as_typed(settings.get(key, False if key.startswith("ideas.") else None))


def _was_built_in(run: RunFolder, key: str) -> bool:
    last = run.checkpoint("last")
    return not last.exists() or bool(find_model(last).ideas.get(key.removeprefix("ideas."), {}).get("built_in"))
