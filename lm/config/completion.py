"""Tab completion. Hydra's own knows only scripts with `@hydra.main`, and not `python -m`. No plug-in is run."""

import itertools
import os
import re
import shlex
from pathlib import Path

from lm.config.command import flags
from lm.config.keys import DEFAULTS, KEYS, SWEEP_KEYS
from lm.config.launcher import LAUNCHERS
from lm.config.reading.experiments import experiment_files
from lm.config.reading.groups import Conf
from lm.config.sweep import METRICS
from lm.errors import UserError
from lm.files import user_path
from lm.keys import AUTO, OneOf
from lm.plugins.decorators import BUILT_IN_SCHEDULES
from lm.schema import MARKS, PATH_KEYS

BASH = """\
_lm_train_others=${_lm_train_others-$(complete -p python 2>/dev/null | sed -n 's/.* -F \\([^ ]*\\) .*/\\1/p')}
_lm_train() {
    local line=${COMP_LINE:0:COMP_POINT} reply
    if [[ $line != *" -m lm.train "* ]]; then
        compopt +o nospace 2>/dev/null
        [[ $_lm_train_others && $_lm_train_others != _lm_train ]] && "$_lm_train_others" "$@"
        return
    fi
    local word=${line##* } python=${1/#\\~/$HOME}
    COMPREPLY=()
    while IFS= read -r reply; do
        COMPREPLY+=("${reply:${#word}-${#2}}")  # bash replaces only what follows the last = sign
    done < <(COMP_LINE=$line "$python" -m lm.train -sc query=bash 2>/dev/null)
    [[ ${#COMPREPLY[@]} == 1 && $COMPREPLY != *[=./] ]] && compopt +o nospace 2>/dev/null
    return 0
}
complete -o nospace -o default -F _lm_train python python3"""
ZSH = """\
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit; }
_lm_train() {
    local line="${words[1,CURRENT-1]} $PREFIX"
    [[ $line == *" -m lm.train "* ]] || { _python "$@"; return; }
    local -a replies=(${(f)"$(COMP_LINE=$line ${~words[1]} -m lm.train -sc query=zsh 2>/dev/null)"})
    (( $#replies )) || { _files; return; }
    compadd -S '' -- ${(M)replies:#*[=./]}
    compadd -- ${replies:#*[=./]}
}
compdef _lm_train python python3"""
FISH = """\
function __lm_train
    set -lx COMP_LINE (commandline -cp)
    set -l python (commandline -cpo)[1]
    $python -m lm.train -sc query=fish 2>/dev/null
end
complete -c python -c python3 -n 'string match -q "* -m lm.train *" -- (commandline -cp)' -f -a '(__lm_train)'"""
SCRIPTS = {
    "install": {"bash": BASH, "zsh": ZSH, "fish": FISH},
    "uninstall": {
        "bash": "complete -r python python3\n"
        '[[ $_lm_train_others ]] && complete -F "$_lm_train_others" python python3\n'
        "unset -f _lm_train\nunset _lm_train_others",
        "zsh": "compdef _python python python3\nunfunction _lm_train",
        "fish": "function __lm_train; end",
    },
}
VALUES = {
    "optim.schedule": BUILT_IN_SCHEDULES,
    "seed": [AUTO],
    "optim.lr": [AUTO],
    "ablation.metric": METRICS,
    "hydra/launcher": LAUNCHERS,
}


def completion(order: str) -> str:
    """For `-sc install=bash` and the like."""
    action, _, shell = order.partition("=")
    if action not in (*SCRIPTS, "query") or shell not in SCRIPTS["install"]:
        raise UserError(f"-sc {order} is not valid: it must be install=, uninstall= or query= with bash, zsh or fish.")
    return "\n".join(candidates(os.environ.get("COMP_LINE", ""))) if action == "query" else SCRIPTS[action][shell]


def candidates(line: str) -> list[str]:
    """The whole words that could stand in place of the line's last, unfinished one."""
    before, _, word = line.rpartition(" ")
    try:
        earlier = shlex.split(before)
    except ValueError:  # an open quote
        return []
    if earlier[-1:] in (["--config"], ["--config-dir"], ["-cd"]):
        return _paths(word)
    if earlier[-1:] in (["--cfg"], ["-c"]):
        return [topic for topic in ("job", "hydra", "all") if topic.startswith(word)]
    if word.startswith("-"):
        return sorted({flag for flag in re.findall(r"--[\w-]+", flags().format_help()) if flag.startswith(word)})
    folders = [user_path(b) for a, b in itertools.pairwise(earlier) if a in ("--config-dir", "-cd")]
    conf = Conf([folder for folder in folders if folder.is_dir()])
    key, equals, value = word.lstrip("+~").partition("=")
    if not equals:
        return [word.removesuffix(key) + found for found in _keys(key, conf, "" if word.startswith("~") else "=")]
    last = value.rpartition(",")[2].lstrip("[")
    return [word.removesuffix(last) + found for found in _values(key, last, conf) if found.startswith(last)]


def _keys(start: str, conf: Conf, ending: str) -> list[str]:
    """Up to the next dot, so that the list stays short."""
    names = [f"{key}{ending}" for key in (*KEYS, *SWEEP_KEYS, *conf.groups(), "hydra/launcher") if key != "optim.name"]
    names += ["ideas.", "callbacks.", "loggers."] if "." not in start else []
    rests = (name.removeprefix(start).partition(".") for name in names if name.startswith(start))
    return sorted({start + part + dot for part, dot, _ in rests})


def _values(key: str, start: str, conf: Conf) -> list[str]:
    if key == "experiment":
        return sorted(experiment_files(conf)) + (_paths(start) if "/" in start else [])
    if key in (*PATH_KEYS, "plugins", "run.root"):
        return _paths(start)
    if conf.is_group(key):
        return conf.options(key)
    is_switch = isinstance(DEFAULTS.get(key), bool) or (key.startswith("ideas.") and key.count(".") == 1)
    choices = [choice for mark in MARKS.get(key, ()) if isinstance(mark, OneOf) for choice in mark]
    return ["false", "true"] if is_switch else [*choices, *VALUES.get(key, ())]


def _paths(start: str) -> list[str]:
    folder, slash, name = start.rpartition("/")
    try:
        found = sorted(user_path(folder + slash).iterdir() if slash else Path().iterdir())
    except OSError:
        return []
    shown = [path for path in found if path.name.startswith(name) and (name or not path.name.startswith("."))]
    return [f"{folder}{slash}{path.name}{'/' if path.is_dir() else ''}" for path in shown]
