"""`hydra.*` settings. Hydra launches a sweep's jobs; lm keeps the folders, the logs and the sweep itself."""

import re
from collections.abc import Iterable

from lm.config.remarks import Remarks

FOLDERS = "Runs go in <run.root>/<run.name>/, so set those keys."
# By the start of the key. The first that fits counts.
CURES = {
    "hydra.run": FOLDERS,
    "hydra.sweep.": FOLDERS,
    "hydra/output": FOLDERS,
    "hydra.output_subdir": "A run's config is always the config.yaml in its folder.",
    "hydra/sweeper": "A sweep is a grid of key=a,b; list ablation.arms, or tune the rate with optim.lr=auto.",
    "hydra.sweeper": "Give axes as key=a,b or hydra.sweeper.params.KEY=a,b, or list ablation.arms.",
    "hydra.mode": "Add -m for a sweep, and leave it out for one run.",
    "hydra.job.name": "Name the runs with run.name.",
    "hydra.job.chdir": "The working folder never changes. " + FOLDERS,
    "hydra.job.env": "Set the variable in your shell, which jobs inherit, or under Slurm in hydra.launcher.setup.",
    "hydra.job.": FOLDERS,
    "hydra.searchpath": "Add a folder with --config-dir.",
    "hydra.callbacks": "Lightning's callbacks go in callbacks.NAME.",
    "hydra/callbacks": "Lightning's callbacks go in callbacks.NAME.",
}
LOGS = "A job's output is in its train.log, and loggers= adds Lightning's loggers."
OTHERWISE = "Only hydra/launcher, hydra.launcher.* and hydra.sweeper.params.* have an effect."


def is_hydra_word(word: str) -> bool:
    return word.lstrip("+~").startswith(("hydra.", "hydra/"))


def without_params_prefix(word: str) -> str:
    """An axis is the same with or without it."""
    return re.sub(r"^(?:\+*|(~))hydra\.sweeper\.params\.", r"\1", word)


def launcher_words(words: Iterable[str], remarks: Remarks) -> list[str]:
    """Those that choose or set up the launcher. Any other gets a warning."""
    words, kept = list(words), []
    launched = any(re.match(r"\+*hydra/launcher=(?!basic$)", word) for word in words)
    for word in words:
        key, _, value = word.lstrip("+~").partition("=")
        if re.match(r"hydra[./]launcher(\.|$)", key) or (launched and key.startswith("hydra.job.env_")):
            kept.append(word)
        elif (key, value) != ("hydra/sweeper", "basic"):
            fallback = LOGS if "logging" in key or key == "hydra.verbose" else OTHERWISE
            cure = next((cure for start, cure in CURES.items() if key.startswith(start)), fallback)
            remarks.warn(f"{key} does nothing in lm. {cure}")
    return kept
