"""The README's and the tutorial's code, run as it is written but on a smaller model."""

import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import runs_in
from markdown_it import MarkdownIt

from lm import cli, train

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks_of(page):
    return MarkdownIt("gfm-like", {"linkify": False}).parse(page.read_text(encoding="utf-8"))


def key_of(word):
    return word.partition("=")[0]


def shrunk(words, small):
    """The page's own text is kept. One seed and one job at a time are enough to see that a command works."""
    own_text = any(key_of(word) == "data.path" for word in words)
    smaller = [word for word in small if not (own_text and key_of(word) == "data.path")] + ["seed=0", "run.jobs=1"]
    replaced = {*map(key_of, smaller), "train.epochs"}
    return [word for word in words if key_of(word) not in replaced] + smaller


@pytest.fixture
def shell(small, monkeypatch):
    def run(line):
        typed = shlex.split(line.removeprefix(".venv/bin/"), comments=True)
        words = [str(match) for word in typed for match in (Path().glob(word) if "*" in word else [word])]
        match words:
            case [] | ["source", ".venv/bin/activate"]:
                pass
            case ["make", target]:
                asking = "make", "--dry-run", "--no-print-directory", "--old-file=.venv/.ready", target, "ARGS="
                recipe = subprocess.run(asking, cwd=ROOT, check=True, capture_output=True, text=True).stdout
                if "lm.train" in recipe:
                    run(recipe)
            case ["echo", text, "|", *command]:
                monkeypatch.setattr("sys.stdin", io.StringIO(text + "\n"))
                run(shlex.join(command))
            case ["python", "-m", "lm.train", *arguments]:
                train.main(shrunk(arguments, small))
            case ["python", script]:
                subprocess.run([sys.executable, script], check=True)
            case ["lm", *arguments]:
                cli.main(arguments)
            case ["llama-completion", *_]:
                if shutil.which(words[0]):
                    brief = *words, "--predict", "4", "--ctx-size", "256"  # the prompt outgrows the shrunk context
                    subprocess.run(brief, stdin=subprocess.DEVNULL, check=True, timeout=60)
            case _:
                pytest.fail(f"This test cannot run: {line}")

    return run


def follow(page, shell):
    """A Python block is saved under the name in its first line."""
    for block in blocks_of(ROOT / page):
        if block.info == "python":
            Path(block.content.split()[1]).write_text(block.content, encoding="utf-8")
        elif block.info == "sh":
            for line in block.content.replace("\\\n", "").splitlines():
                shell(line)


def test_the_readme(shell):
    follow("README.md", shell)
    runs = [run for folder in Path("runs").iterdir() for run in runs_in(folder)]
    assert {run.status() for run in runs} == {"finished"}
    assert {"bigram_rows", "scaled_attention"} <= {idea for run in runs for idea in run.config()["ideas"]}


def test_the_tutorial(shell):
    follow("docs/tutorial.md", shell)
    report = json.loads(Path("runs/smear/report.json").read_text(encoding="utf-8"))
    assert (report["score"], report["effects"][0]["factor"]) == ("val_bpb_trained", "ideas.smear")
    assert Path("chat/model.gguf").stat().st_size


def anchors_of(page):
    blocks = blocks_of(page)
    titles = (blocks[at + 1].content for at, block in enumerate(blocks) if block.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_in_the_manual_leads_somewhere():
    broken = []
    for page in PAGES:
        for part in (part for block in blocks_of(page) for part in block.children or []):
            link = part.attrs.get("href") or part.attrs.get("src")
            if link and "://" not in link:
                file, _, anchor = link.partition("#")
                target = page.parent / file if file else page
                if not target.exists() or (anchor and anchor not in anchors_of(target)):
                    broken.append(f"{page.name}: {link}")
    assert not broken
