"""Scoring stored models by other measures: the user's own, those of chat replies, and lm-eval's tasks."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from lm.console import progress, warn_once
from lm.data.config import source_names
from lm.data.masks import BLOCKS
from lm.errors import UserError
from lm.inference import replies
from lm.inference.evaluation import own_corpus
from lm.inference.harness_tasks import is_task, task_score
from lm.inference.language_model import load_with
from lm.launch.planning.plan import Plan
from lm.plugins.catalog import Catalog, Definition
from lm.plugins.loading import blaming, files_read
from lm.reporting.collecting.scores import measure_version
from lm.source import code_digest
from lm.storage.folder import BY_SOURCE, RunFolder
from lm.storage.listing import FIELDS
from lm.storage.model_folder import edited_ideas, find_model
from lm.storage.records import Measurement, Measures
from lm.storage.runs import read_runs
from lm.storage.sweep_record import read_sweep_record

BUILT_IN = {name: function for name, function in vars(replies).items() if hasattr(function, "better")}
LM_VERSION = code_digest("inference", with_messages=False)  # A change to this code can change any measure.
Plugins = Sequence[str | Path]


def check_score(plan: Plan, name: str) -> None:
    """Refuse a mistyped ablation.score before any training."""
    known: set[str] = set()
    for job in plan.arms:
        data = job.config.data
        if len(sources := source_names(data.val_path or data.path)) > 1:
            known.update(BY_SOURCE + source for source in sources)
        # A callback may build the name that it logs from several strings, so any part of the name counts as a match.
        texts = [text for own in job.own_code.targets.values() for text in own.code.constants()]
        texts += [value for key, value in job.settings.items() if key.startswith("callbacks.")]
        known.update(name for text in texts if isinstance(text, str) and len(text) > 2 and text in name)
    own = _wanted(name, plan.jobs[0].config.plugins, known).get(name)
    if own and not all(_is_current(RunFolder(Path(path)), name, own) for path in plan.sweep.question.confirms):
        raise UserError(
            f"The measure {name} has changed since it chose the best attempt, so a confirmation would test something "
            "else. Keep the measure in a file of its own, and repeat the original sweep."
        )


def measure_plan(plan: Plan) -> None:
    """Score the plan's runs, and those that earlier commands have added to its sweep."""
    plugins = {job.folder.path: job.config.plugins for job in plan.jobs}
    name = None
    if plan.is_sweep and (record := read_sweep_record(plan.sweep.folder)):
        name = record.question.score
        for folder in filter(None, (job.folder for job in record.jobs)):
            plugins.setdefault(plan.sweep.folder / folder, plan.jobs[0].config.plugins)
    measure_runs(plugins, name)


def measure_runs(plugins: Mapping[Path, Plugins], name: str | None) -> None:
    """Bring the named measure, and all of the user's, up to date for the runs below some folders.

    `plugins` maps each folder to the plug-ins that its models may run. The first folder's also define the measures.
    """
    runs = {run: plugins[folder] for folder in plugins for run in read_runs(folder)[0] if run.result}
    known = {measure for run in runs for measure in run.measures}
    for measure, own in _wanted(name if runs else None, next(iter(plugins.values())), known).items():
        try:
            with progress(f"Measuring {measure}", len(runs)) as update:
                for done, (run, files) in enumerate(runs.items(), start=1):
                    # To score a confirmation again with an edited measure would be a second chance on the same text.
                    if run.config["data.fresh_part"] is None or measure not in run.measures:
                        _update(run.folder, files, measure, own)
                    elif not _is_current(run.folder, measure, own):
                        warn_once(
                            f"The measure {measure} has changed. A confirmation keeps the values that it was first "
                            "given. To confirm a result with the new measure, run the confirmation on other seeds."
                        )
                    update(done)
        except UserError as error:
            if measure == name:
                raise
            warn_once(str(error))


def _wanted(name: str | None, plugins: Plugins, known: Collection[str]) -> dict[str, Definition | None]:
    """Return the measures to compute, each with its definition if it is the user's. The runs have the `known` ones."""
    own: dict[str, Definition | None] = {each.name: each for each in Catalog(plugins).all_own("metric")}
    if taken := own.keys() & FIELDS:
        raise UserError(f"lm already has a column called {min(taken)}. Give your @lm.metric function another name.")
    names = {*own, *known, "val_bpb"}
    if not name or (name not in BUILT_IN and names & {name, BY_SOURCE + name}):
        return own
    if name in BUILT_IN or is_task(name):
        return {name: None} | own
    raise UserError(
        f"There is no measure '{name}'. These exist: {', '.join(sorted({*names, *BUILT_IN}))}. You can also name a "
        "task of lm-eval, or a number that a callback logs. For your own @lm.metric, add plugins=FILE when you train, "
        "or --plugin FILE for a report."
    )


def _is_current(run: RunFolder, name: str, own: Definition | None) -> bool:
    stored = run.stored_measures().get(name)
    if not stored or (own and stored.better != vars(own.function)["better"]):
        return False
    return (stored.version, stored.lm_version) == (measure_version(own, stored.files), LM_VERSION)


def _update(run: RunFolder, plugins: Plugins, name: str, own: Definition | None) -> None:
    plugin = own.plugin if own else None
    if own and plugin and Path(plugin).is_file():
        plugin = own.code.main.file
    # If the project has been copied, the same measure reads other files, so it is computed again.
    if _is_current(run, name, own) and run.stored_measures()[name].plugin == plugin:
        return
    stored = find_model(run.path)
    ideas = stored.find_ideas(plugins)
    if edited_ideas(stored.ideas, ideas):  # The edited code would make another model of these weights.
        return
    model = load_with(run.path, "cpu", ideas)  # It is loaded for each measure, since one may change it.
    speakers = []
    if own:
        takes_text = "corpus" in inspect.signature(own.function).parameters
        arguments = {"corpus": own_corpus(model, str(run.path))} if takes_text else {}
        returned = []
        with blaming(f"The measure {name}, on {run.path},"):
            read = files_read([own.code], [], lambda: returned.append(own.function(model, **arguments)))
        found, better, files = returned[0], vars(own.function)["better"], list(map(str, read))
    elif function := BUILT_IN.get(name):
        examples = replies.enough_replies(model, own_corpus(model, str(run.path)))
        found, better, files = function(examples), function.better, []
        speakers = sorted({reply.speaker for reply in examples.real})
    else:
        found, better, files = task_score(model, name)
    values = torch.zeros(0)
    with suppress(TypeError, ValueError, RuntimeError):
        values = torch.atleast_1d(torch.as_tensor(found, dtype=torch.float64))
    if values.ndim > 1 or not values.mean().isfinite():
        raise UserError(
            f"The measure {name} returned {found!r:.80} for {run.path}. "
            "It must return one finite number, or a list with one for each example."
        )
    blocks = values.tensor_split(min(BLOCKS, len(values))) if len(values) > 1 else ()
    shares = [block.sum().item() / len(values) for block in blocks]
    measured = Measurement(
        values.mean().item(),
        list(map(len, blocks)),
        shares,
        better,
        measure_version(own, files),
        files,
        plugin,
        LM_VERSION,
        speakers,
    )
    run.write(Measures(run.stored_measures() | {name: measured}))
