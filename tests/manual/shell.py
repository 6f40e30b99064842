"""Carries out the manual's blocks as they are written, but on a small model and a short text."""

import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
import yaml
from helpers import start, train
from manual.blocks import ROOT

from lm import cli
from lm.config.command import parse
from lm.keys import within
from lm.plugins.catalog import Catalog
from lm.schema import BUDGET_KEYS
from lm.train import main

ADDRESS = "http://127.0.0.1:8000"
# The manual shows a few lines of an idea alone, and these are the names that they take for granted.
AROUND_A_FRAGMENT = """\
import lm, torch

@lm.idea
def fragment(model):
    block, table = model.blocks[0], model.embedding
    router = block.attention.out
    model.norm.weight.data *= 2
"""
QUICKER = "run.jobs=1", "model.n_layers=1", "train.steps=4", "train.eval_every=100", "data.val_fraction=0.03"
SMALLER_BENCHMARKS = {
    "benchmarks.samples": ["--samples", "2"],
    "benchmarks/prepare.py": ["--megabytes", "0.05", "--formats", "txt"],
}


def key_of(word):
    return word.partition("=")[0]


def swept_by_experiment(name):
    file = ROOT / "experiments" / f"{name}.yaml"
    content = yaml.safe_load(file.read_bytes()) if file.is_file() else {}
    return content.get("hydra", {}).get("sweeper", {}).get("params", {})


def shrunk(words, small):
    """What the page gives is kept, but for its length and its seeds."""
    given = dict(word.split("=", 1) for word in words if "=" in word)
    if "--config" in words or given.get("experiment", "").endswith("confirm.yaml"):  # its sweep was shrunk
        return words
    smaller = dict(word.split("=", 1) for word in (*small, *QUICKER)) if "run.extend" not in given else {}
    budgets = {*BUDGET_KEYS} & {*given, *swept_by_experiment(given.get("experiment"))}
    if budgets:
        smaller.pop("train.steps", None)
    if "train.minutes" in budgets - given.keys():
        smaller["train.minutes"] = "0.001,0.002"
    if "train.epochs" in budgets:
        smaller["data.max_tokens"] = "64"
    if "train.minutes" in given:
        smaller["train.minutes"] = "0.002"
    if "train.steps" in given:
        smaller["train.steps"] = ",".join(str(min(16, int(steps) // 10)) for steps in given["train.steps"].split(","))
    if "experiment" in given:
        smaller["seed"] = "0"
    elif given.get("seed") == "0,1,2":
        smaller["seed"] = "0,1"
    if "model/arch" in given or given.get("experiment") in ("league", "swift_parts"):  # these need two layers
        smaller["model.n_layers"] = "2"
    if "hydra/sweeper" in given or given.get("experiment") == "tuned":
        smaller["hydra.sweeper.n_trials"] = "2"
    if given.get("experiment") == "depth":  # its arms differ in that alone
        del smaller["model.n_layers"]
    if given.get("data.path") == "export.zip":  # a chat's speakers and placeholders take up tokens
        smaller["tokenizer.vocab_size"] = "360"
    if "train.init_from" in given:
        smaller = {key: value for key, value in smaller.items() if not within(key, "model", "tokenizer")}
    for key in {"data.path", "run.jobs", "hardware"} & given.keys():
        smaller.pop(key, None)
    return [word for word in words if key_of(word) not in smaller] + [f"{key}={smaller[key]}" for key in smaller]


def expanded(line):
    """The words that a shell makes of a line, with its quotes, patterns and variables. A pipe is a word."""
    line = re.sub(r'^(echo ".*") \|', r"\1 '|'", line)
    done = subprocess.run(["bash", "-c", rf"printf '%s\0' {line}"], check=True, capture_output=True, text=True)
    return done.stdout.split("\0")[:-1]


class Shell(ExitStack):
    """Runs lm's commands in this process, which saves each one's imports."""

    def __init__(self, small, run, monkeypatch):
        super().__init__()
        self.small, self.run, self.monkeypatch = small, run, monkeypatch
        self.address = ADDRESS
        for module in "lm.train", "lm.config.command":
            monkeypatch.setattr(f"{module}.parse", lambda words: parse(shrunk(list(words), small)))

    def follow(self, block):
        content = re.sub(r"(?<![$\w])RUN(?![=\w])", str(self.run), block.content).replace(ADDRESS, self.address)
        named = re.match(r"# ([\w/]+\.(py|yaml))", content)
        if block.kind == "sh":
            for line in content.splitlines():
                self.command(expanded(line))
        elif named:
            self.save_and_try(Path(named[1]), content)
        elif content.startswith(("import ", "from ")):
            exec(content, {})
        else:
            self.save_and_try(Path("fragment.py"), AROUND_A_FRAGMENT + textwrap.indent(content, "    "))

    def save_and_try(self, file, content):
        """A page may show a file without a command that uses it."""
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content, encoding="utf-8")
        if file.parts[0] == "experiments":
            main(["-m", f"experiment={file.stem}"])
        elif file.parts[0] == "conf":
            main([f"{file.parent.name}={file.stem}"])
        elif "@lm." in content:
            for name in Catalog([file]).names("idea"):
                train(*self.small, *QUICKER[1:], f"plugins={file}", f"ideas.{name}=true", "run.root=tried")
            for name in re.findall(r"@lm\.schedule.*\ndef (\w+)", content):
                train(*self.small, *QUICKER[1:], f"plugins={file}", f"optim.schedule={name}", "run.root=tried")

    def command(self, words):
        match words:
            case ["source", ".venv/bin/activate"] | ["make", "setup" | "test"]:
                pass  # they have led to this test
            case [assignment] if "=" in assignment:
                self.monkeypatch.setenv(*assignment.split("=", 1))
            case ["make", target]:
                asking = "make", "--dry-run", "--no-print-directory", "--old-file=.venv/.ready", target, "ARGS="
                recipe = subprocess.run(asking, cwd=ROOT, check=True, capture_output=True, text=True).stdout
                self.command(expanded(recipe.removeprefix(".venv/bin/")))
            case ["echo", text, "|", *command]:
                self.monkeypatch.setattr("sys.stdin", io.StringIO(text + "\n"))
                self.command(command)
            case ["python", "-m", "lm.train", *arguments]:
                main(arguments)
            case ["python", "-m", "json.tool", *_]:
                subprocess.run([sys.executable, *words[1:]], check=True)
            case ["python", "-m", "benchmarks.commands", *flags, one, other]:
                commands = (shlex.join([settings, *self.small]) for settings in (one, other))
                subprocess.run([sys.executable, "-m", "benchmarks.commands", *flags, *commands], cwd=ROOT, check=True)
            case ["python", "-m", module, *arguments]:
                self.monkeypatch.setattr("sys.argv", [module, *arguments, *SMALLER_BENCHMARKS.get(module, [])])
                runpy.run_module(module, run_name="__main__")
            case ["python", script]:
                runpy.run_path(script)
            case ["python", script, *arguments]:
                subprocess.run([sys.executable, ROOT / script, *arguments, *SMALLER_BENCHMARKS[script]], check=True)
            case ["lm", "serve", *arguments]:
                server = self.enter_context(start("serve", *arguments, "--port", "0", module="lm"))
                self.callback(server.kill)
                for line in server.stdout:
                    print(line)
                    if found := re.search(r"http://[^/]+", line):
                        self.address = found[0]
                        return
                pytest.fail("The server did not start.")
            case ["curl", url, "--header", header, "--data", body]:
                with urlopen(Request(url, body.encode(), dict([header.split(": ")])), timeout=60) as reply:
                    print(reply.read().decode())
            case ["lm", *arguments]:
                if "--chat" in arguments and not isinstance(sys.stdin, io.StringIO):
                    self.monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
                cli.main(arguments)
            case ["llama-completion", *_]:
                if shutil.which(words[0]):
                    brief = *words, "--predict", "4", "--ctx-size", "256"  # the prompt outgrows the shrunk context
                    subprocess.run(brief, stdin=subprocess.DEVNULL, check=True, timeout=60)
            case _:
                pytest.fail(f"This test cannot run {words}. Teach it to, or mark the block <!-- not run: REASON -->.")
