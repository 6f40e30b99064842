"""Checks for a job that resumes, extends or fine-tunes a stored run, or that repeats one from its config."""

import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from lm.config.starting_model import LONGEST_CONTEXT
from lm.config.stored import run_of
from lm.config.sweep import RunSpec
from lm.console import note_once, warn_once
from lm.data.reading.sources import urls_in
from lm.errors import UserError
from lm.keys import as_typed, within
from lm.privacy import without_credentials
from lm.schema import BUDGET_KEYS, settings_of
from lm.storage.folder import RunFolder
from lm.storage.identity import first_difference
from lm.storage.model_folder import edited_ideas, find_copy, find_model
from lm.storage.records import FILE
from lm.storage.texts import corpus_of
from lm.training.job import Job
from lm.training.starting_model import check_start

TEXT_FILES = "data.path", "data.val_path", "tokenizer.path"


def starting_weights(job: Job, is_untimed: bool) -> Path | None:
    """Return the file that a new run starts from, once it has been checked."""
    config = job.config
    if config.run.extend:
        run = RunFolder(Path(config.run.extend))
        last = run.checkpoint("last")
        if run.status() != "finished":
            raise UserError(
                f"run.extend needs a finished run, and {run.path} is {run.status()}. Finish it first with run.resume."
            )
        if not last.exists():
            raise UserError(f"{last} is missing. Restore it, or start from the run's weights with train.init_from.")
        check_resume(run, job, may_change=BUDGET_KEYS)
        if not is_untimed and job.steps <= (done := run.result().steps):
            raise UserError(
                f"{run.path} has trained for {done:,} steps, and this budget gives {job.steps:,}. "
                f"The budget is for the whole run, so give a larger one, such as train.steps={2 * done}."
            )
        if kept := [key for key in run.manifest().automatic if key not in ("seed", "optim.lr")]:
            warn_once(f"The values of {', '.join(kept)} stay as lm chose them for the shorter run.")
        return last
    if not config.train.init_from:
        return None
    stored = find_model(config.train.init_from)
    check_start(config, job.own_code.ideas, stored)
    if config.model.context == LONGEST_CONTEXT < stored.config.context:
        note_once(
            f"To save time and memory, lm trains with a context of {LONGEST_CONTEXT:,} tokens instead of that model's "
            f"{stored.config.context:,}. Set model.context to choose another."
        )
    for name in edited_ideas(stored.ideas, job.own_code.ideas):
        warn_once(f"The code of the idea {name} has changed since the model of train.init_from was trained.")
    return stored.weights


def check_resume(run: RunFolder, job: Job, may_change: Sequence[str] = ()) -> None:
    stored = settings_of(run.config())
    if key := first_difference(stored | {key: job.settings[key] for key in may_change}, job.settings):
        before, now = (
            as_typed(each.get(key, False if within(key, "ideas") else None)) for each in (stored, job.settings)
        )
        raise UserError(
            f"{run.path} was started with {key}={before}, and cannot go on with {now}. "
            "Leave that setting out, or start a new run from its weights with train.init_from."
        )
    if run.manifest().data_fingerprint != job.data_fingerprint:
        raise UserError(f"The text has changed since {run.path} was started. Restore it, or point data.path at a copy.")
    require_same_code(run, job, run.manifest().definitions | job.fingerprints)


def run_behind(spec: RunSpec, key: str) -> RunFolder | None:
    """Return the stored run whose config.yaml has set that key, as happens with --config."""
    source = spec.sources.get(key)
    return run_of(source.file) if source and source.stored and source.file else None


def check_repeat(spec: RunSpec, job: Job) -> None:
    """A repeat must give the same weights, so the run's files must be unchanged, unless the user names them again."""
    if job.config.run.resume or job.config.run.extend:
        return
    original = None if job.trial else spec.original
    if original and (original.data_fingerprint, original.definitions) != (job.data_fingerprint, job.fingerprints):
        warn_once("The text or an idea's code has changed since the stored runs, so the results will differ.")
    run = run_behind(spec, "train.init_from")
    if run and run.manifest().start_digest not in (None, job.start_digest):
        raise UserError(
            f"The weights in {job.config.train.init_from} are not those that {run.path} started from, and the run "
            "keeps no copy of them. Restore them, or add train.init_from=PATH to start from these."
        )
    if run := run_behind(spec, "plugins"):
        keys = run.manifest().definitions.keys() & job.fingerprints.keys()
        require_same_code(run, job, keys if run_behind(spec, "optim.name") else keys - {"optim"})
    run = next(filter(None, (run_behind(spec, key) for key in job.settings)), None)
    if not run:
        return
    manifest = run.manifest()
    if (manifest.code_hash, manifest.precision) != (job.code_hash, job.hardware.precision):
        warn_once("The original run used another version of lm or torch, or another precision. Its weights may differ.")
    if manifest.data_fingerprint == job.data_fingerprint or _is_named_anew(run, spec, job, "data.path"):
        return
    # The tokens differ from the run's. If a changed setting could explain that, read the text again as the run did.
    of_text = [key for key in job.settings if within(key, "data", "tokenizer") or key == "train.init_from"]
    has_changed = len(set(map(spec.sources.get, of_text))) == 1
    if not has_changed and not (run.config()["data"]["val_path"] and _is_named_anew(run, spec, job, "data.val_path")):
        with suppress(UserError):  # The run may have lost its model.
            has_changed = corpus_of(run, find_model(run.path).tokenizer()).fingerprint != manifest.data_fingerprint
    if has_changed:
        files = [f"{key}={as_typed(job.settings[key])}" for key in TEXT_FILES if job.settings[key]]
        raise UserError(
            f"{' or '.join(files) or 'The built-in text'} is not what {run.path} was trained on, and the run keeps "
            "no copy of its text. Restore it, or add data.path=PATH to train on a copy, or on the text as it is now."
        )


def _is_named_anew(run: RunFolder, spec: RunSpec, job: Job, key: str) -> bool:
    """Whether the user asks for another file. Giving the same URL again does not count, since lm never stores it."""
    path = without_credentials(job.settings[key])
    return not run_behind(spec, key) and not (urls_in(path) and path == settings_of(run.config())[key])


def require_same_code(run: RunFolder, job: Job, keys: Iterable[str]) -> None:
    before = run.manifest().definitions
    changed = {key for key in keys if before.get(key) != job.fingerprints.get(key)}
    files = {key for key in changed if key.startswith(FILE)}
    for key in sorted(changed - files):
        definition = job.own_code.definitions.get(key)
        if definition and definition.built_in:  # It may change like the rest of lm, if the run had no plug-in for it.
            last = run.checkpoint("last")
            if not last.exists() or ((idea := find_model(last).ideas.get(definition.name)) and idea["built_in"]):
                continue
        hint = "Name the plug-ins that it was trained with."
        if definition and (snapshot := find_copy(run, definition.code.main.relative_path.as_posix())):
            hint = f"To use the run's own copy of it, add plugins={shlex.quote(str(snapshot))}"
        raise UserError(f"The code of {key.removesuffix('._target_')} is not what {run.path} was started with. {hint}")
    if files := files & before.keys():  # lm 0.2 did not record any files.
        raise UserError(
            f"The {min(files)}, which your code reads, is not what {run.path} was started with. Restore it, or "
            "start a new run from its weights with train.init_from."
        )
