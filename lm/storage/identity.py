"""What makes a run the run that it is. Equal runs get the same folder, and only they can be resumed or reused."""

import functools
from collections.abc import Mapping
from importlib.metadata import version

from lm.keys import Kind
from lm.schema import Settings, is_of
from lm.source import code_behind, digest

# A result follows from whatever these can reach.
TRAINING_CODE = (
    "lm.launch.running.in_process.train_here",
    "lm.launch.planning.budget.total_steps",
    "lm.ideas.checks.examine.examine",
)
BESIDE_THE_RESULT = (
    *("load_corpus", "find_prepared", "Reader"),  # these count through the fingerprint of the tokens
    "one_run",  # this through that of the starting weights
    *("Catalog", "Code"),  # and these through that of the user's code
    *("RunFolder", "record_start", "provenance", "mirror_of", "_Terminal", "LanguageModel"),  # these keep and show
    *("_decoding_speed", "_with_yardstick", "with_advice", "blaming", "warn", "note_once", "code_hash"),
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
    """Such as ["callbacks.early_stopping"], from settings by dotted key."""
    named = dict.fromkeys(".".join(key.split(".")[:2]) for key in settings if key.startswith("callbacks."))
    return [name for name in named if settings.get(f"{name}._target_") not in WATCHERS]


def arm_settings(settings: Settings) -> Settings:
    """Those that can change the result."""
    acting = tuple(f"{name}." for name in acting_callbacks(settings))
    also = (*acting, CALLBACK_INTERVAL) if acting else ()
    return {
        key: value
        for key, value in settings.items()
        if key.startswith(also) or not (is_of(key, Kind.INCIDENTAL) or key.startswith("callbacks."))
    }


def defining_settings(settings: Settings) -> Settings:
    """Those that count as they are written."""
    return {key: value for key, value in arm_settings(settings).items() if not is_of(key, Kind.INDIRECT)}


def first_difference(one: Settings, other: Settings) -> str | None:
    """A key that makes them two runs."""
    ours = defining_settings(one)
    theirs = defining_settings(other)
    keys = sorted(ours | theirs, key=lambda key: key == CALLBACK_INTERVAL)
    return next((key for key in keys if ours.get(key) != theirs.get(key)), None)


def code_marks(definitions: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """A run's fingerprints, by what each is of. Two optimizers or callbacks are not two versions of one."""
    marks = {}
    for name, mark in definitions.items():
        key = "optim.name" if name == "optim" else name
        marks[f"{key}={settings[key]}" if isinstance(settings.get(key), str) else key] = mark
    return marks


@functools.cache
def code_hash() -> str:
    """Of the source that training runs: lm's, and the release of torch."""
    source = code_behind(TRAINING_CODE, BESIDE_THE_RESULT, with_messages=False)
    return digest([source, version("torch").partition("+")[0]])


def run_id(settings: Settings, **resolved: object) -> str:
    """`resolved` is what the settings came to: the text, the hardware, the starting weights and the user's code."""
    return digest([defining_settings(settings), code_hash(), {name: part for name, part in resolved.items() if part}])
