"""What makes a run the run that it is. Equal runs get the same folder, and only they can be resumed or reused."""

import functools
from collections.abc import Mapping
from importlib.metadata import version

from lm.data.config import source_names
from lm.keys import Kind
from lm.schema import Settings, is_of
from lm.source import code_digest, digest

# The files and folders of lm that decide a run's numbers. A test watches a real run for any that are missing here.
# The text, the starting weights and the user's code count by their own fingerprints, and the budget by its steps.
NUMERICAL_CODE = (
    "model",
    "ops",
    "ideas/apply.py",
    "ideas/examine.py",
    "ideas/probe.py",
    "data/batches.py",
    "data/corpus.py",
    "data/history.py",
    "data/masks.py",
    "data/split.py",
    "data/token_streams.py",
    "inference/scoring.py",
    "training/fit.py",
    "training/hardware.py",
    "training/job.py",
    "training/module.py",
    "training/objective.py",
    "training/optimizers.py",
    "training/recorder.py",
    "training/starting_model.py",
)
# Callbacks that are known only to watch. Any other can change the result.
WATCHERS = {
    "lm.callbacks.Profiler",
    *(
        f"lightning.pytorch.callbacks.{name}"
        for name in ("DeviceStatsMonitor", "LearningRateMonitor", "ModelCheckpoint", "ModelSummary", "RichModelSummary")
    ),
}
CALLBACK_INTERVAL = "train.log_every"  # a callback acts on what this lets it see


def acting_callbacks(settings: Settings) -> list[str]:
    """Return the keys of the callbacks that can change the result, such as ["callbacks.early_stopping"]."""
    named = dict.fromkeys(".".join(key.split(".")[:2]) for key in settings if key.startswith("callbacks."))
    return [name for name in named if settings.get(f"{name}._target_") not in WATCHERS]


def arm_settings(settings: Settings) -> Settings:
    """Return the settings that can change the result."""
    acting = tuple(f"{name}." for name in acting_callbacks(settings))
    also = (*acting, CALLBACK_INTERVAL) if acting else ()
    return {
        key: value
        for key, value in settings.items()
        if key.startswith(also) or not (is_of(key, Kind.INCIDENTAL) or key.startswith("callbacks."))
    }


def defining_settings(settings: Settings) -> Settings:
    """Return the settings that count as they are written, unlike a path, whose content counts."""
    return {key: value for key, value in arm_settings(settings).items() if not is_of(key, Kind.INDIRECT)}


def first_difference(one: Settings, other: Settings) -> str | None:
    """Return a key that makes them two different runs, if there is one."""
    ours = defining_settings(one)
    theirs = defining_settings(other)
    keys = sorted(ours | theirs, key=lambda key: key == CALLBACK_INTERVAL)
    return next((key for key in keys if ours.get(key) != theirs.get(key)), None)


def code_marks(definitions: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Key a run's code fingerprints by setting and value, since two optimizers are not two versions of one."""
    marks = {}
    for name, mark in definitions.items():
        key = "optim.name" if name == "optim" else name
        marks[f"{key}={settings[key]}" if isinstance(settings.get(key), str) else key] = mark
    return marks


@functools.cache
def code_hash() -> str:
    """Return the fingerprint of the code that decides a run's numbers: lm's own, and the release of torch."""
    source = code_digest(*NUMERICAL_CODE, with_messages=False)
    return digest([source, version("torch").partition("+")[0]])


def run_id(settings: Settings, **resolved: object) -> str:
    """`resolved` is what the settings came to: the text, the hardware, the starting weights and the user's code."""
    # The scores of several sources are stored under their names, so a renamed source makes another run.
    lists = (source_names(settings.get(key)) for key in ("data.path", "data.val_path"))
    resolved["sources"] = [names for names in lists if len(names) > 1]
    return digest([defining_settings(settings), code_hash(), {name: part for name, part in resolved.items() if part}])
