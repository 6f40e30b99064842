"""The files and the terminal, read back as their readers would."""

import base64
import codecs
import csv
import json
import math
import shlex
import statistics
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import lm
from lm.config.expand import expand
from lm.console import console
from lm.reporting import analyse
from lm.reporting.answers import make_report, print_answer
from lm.reporting.outputs.confirm import write_confirmation

AWKWARD = ["<b>x</b> | *y* [z](w)", "=1+1", "日本語 $a^$", "_hidden"]


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts, self.addresses = [], []
        self.feed(html)

    def handle_data(self, data):
        self.texts.append(data)

    def handle_starttag(self, tag, attrs):
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def plots(self):
        images = [address.partition("base64,")[2] for address in self.addresses if "svg" in address[:20]]
        return [" ".join(ElementTree.fromstring(base64.b64decode(image)).itertext()) for image in images]


def read_report(folder):
    return json.loads((folder / "report.json").read_text("utf-8"), parse_constant=pytest.fail)


def read_csv(folder):
    with (folder / "runs.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def confirmation(folder):
    write_confirmation(analyse(folder), folder)
    return expand([f"experiment={folder / 'confirm.yaml'}"])


@pytest.mark.integration
def test_the_command_writes_every_file_without_the_training_stack(lab):
    script = """
import argparse, sys
from lm.commands import report
parser = argparse.ArgumentParser()
report.add_arguments(parser)
report.run(parser.parse_args())
assert not {"torch", "lightning", "hydra", "wandb", "pandas"} & set(sys.modules)
"""
    command = [sys.executable, "-c", script, lab.rates(), "--tuned", "optim.lr"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "model.qk_norm=true helps." in done.stdout

    report = read_report(lab.folder)
    (effect,) = report["effects"]
    expected = {"factor": "model.qk_norm", "baseline": False, "level": True, "seeds": 3, "verdict": "helps"}
    assert expected.items() <= effect.items()
    assert effect["low"] < effect["difference"] < effect["high"] < 0 < effect["p_adjusted"] < 0.05
    assert (report["format_version"], report["exploratory"]) == (2, True)

    rows = read_csv(lab.folder)
    scores = [float(row["val_bpb"]) for row in rows if (row["model.qk_norm"], row["optim.lr"]) == ("true", "0.1")]
    assert (len(rows), report["arms"][1]["val_bpb"]) == (24, pytest.approx(sum(scores) / 3))
    assert report["winner"]["val_bpb"] == min(scores)

    page = Document((lab.folder / "report.html").read_text("utf-8"))
    assert all(address.startswith("data:") for address in page.addresses)
    assert len(page.plots()) == 5
    assert "training loss" in page.plots()[3]
    for name in "effects", "differences", "curves", "tuning", "cost":
        assert (lab.folder / "report-figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert ElementTree.parse(lab.folder / "report-figures" / f"{name}.svg").getroot().tag.endswith("svg")
    for fact in "State of the Union", "6 layers, width 256", "200 steps", "fp32", "python -m lm.train -m":
        assert fact in " ".join(page.texts)


def test_the_terminal_fits_80_columns_and_cuts_no_number(lab, capsys, monkeypatch):
    monkeypatch.setattr(console, "size", (80, 24))
    report = analyse(lab.toggles())
    print_answer(report)
    printed = capsys.readouterr().out
    assert max(len(line) for line in printed.splitlines() if str(lab.folder) not in line) <= 80
    for arm in report.arms.values():
        rows = [
            line.removeprefix(arm.label).split() for line in printed.splitlines() if line.startswith(f"{arm.label} ")
        ]
        score, size = f"{arm.score:.4f}", "1.52M" if arm.levels["model.ple"] else "951k"
        quality = (
            f"3 {score} ± {statistics.stdev(arm.finished):.4f} {score} {2.4 * arm.score:.3f} {2.5 * arm.score:.3f}"
        )
        cost = f"{size} 410k 2.46T {33 if arm.levels['model.ple'] else 30} 6M 512"
        assert " ".join(cell for row in rows for cell in row) == f"{cost} {quality}"
    assert "parameters +60%" in printed


@pytest.mark.filterwarnings("error")
def test_a_users_text_stays_text(lab, capsys):
    lab.folder = lab.folder.with_name("it's $(my) [bold] 実験")
    sets = {name: {"model.d_ff": 64 * (index + 1)} for index, name in enumerate(AWKWARD)}
    report = make_report(lab.sweep({"arm": AWKWARD}, lambda *_: 2, seeds=[0, 1], sets=sets))

    page = Document((lab.folder / "report.html").read_text("utf-8"))
    markdown = Document(MarkdownIt().enable("table").render((lab.folder / "report.md").read_text("utf-8")))
    for name in AWKWARD:
        assert name in page.texts
        assert name in markdown.texts
        assert name in page.plots()[-1]
    latex = (lab.folder / "report.tex").read_text("utf-8")
    assert r"\textless{}b\textgreater{}x\textless{}/b\textgreater{} \textbar{} {*}y{*} {[}z{]}(w) &" in latex
    assert r"日本語 \$a\textasciicircum{}\$ &" in latex
    assert "\n\\_hidden &" in latex
    assert "'=1+1" in {row["arm"] for row in read_csv(lab.folder)}

    print_answer(report)
    lines = capsys.readouterr().out.splitlines()
    generate, confirm = (shlex.split(line) for line in lines if line.startswith(("  lm generate", "  python")))
    assert generate[:4] == ["lm", "generate", str(report.winner.path), "--prompt"]
    assert confirm[-1] == f"experiment={lab.folder / 'confirm.yaml'}"


def test_control_characters_in_names_keys_and_paths_reach_no_output(lab, capsys):
    live = "\x1b[2J\x07\r\u202e'"
    lab.folder, key = lab.folder.with_name(f"a{live}"), f"optim.options.k{live}"
    sets = {"plain": {}, f"b{live}\0": {"data.path": f"c{live}\0", f"optim.options.j{live}": 1}}
    results = lm.report(lab.sweep({"arm": list(sets), key: [1, 2]}, lambda *_: 2, seeds=[0, 1], sets=sets), by=key)
    print_answer(results._source)
    printed, figures = capsys.readouterr().out, sorted(lab.folder.glob("report-figures/*.svg"))
    files = [*figures, *(lab.folder / f"report.{kind}" for kind in ("tex", "md", "html"))]
    outputs = printed, repr(results), results._repr_html_(), *(file.read_bytes().decode() for file in files)
    for output in outputs:
        assert not set(output) & set("\x1b\x07\r\u202e\0")
    assert all(ElementTree.parse(figure) for figure in figures)
    generate = next(line for line in printed.splitlines() if line.startswith("  lm generate"))
    quoted = generate.split()[2]
    assert codecs.escape_decode(quoted.removeprefix("$'").removesuffix("'"))[0].decode() == str(results.winner)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("fate", "seeds", "tuned", "answer"),
    [
        (2, [0], [], "Cannot tell for optim.clip=inf."),
        (2, [0], ["optim.clip"], "The best setting tried is"),
        ("diverged", [0, 1], [], "Cannot tell for optim.clip=inf."),
        ("failed", [0], [], "No run has finished"),
    ],
)
def test_a_sweep_with_little_to_show_still_gets_a_report(lab, capsys, fate, seeds, tuned, answer):
    lab.sweep({"optim.clip": [1.0, math.inf]}, lambda *_: fate, seeds, tuned=tuned)
    (lab.folder / "run1-seed0" / "metrics.jsonl").write_text("damaged\n")
    print_answer(make_report(lab.folder, planned_only=True))
    report = read_report(lab.folder)
    assert answer in report["answer"]
    assert answer in capsys.readouterr().out
    assert all(effect["low"] is effect["p_adjusted"] is None for effect in report["effects"])
    assert (report["winner"] is None) == isinstance(fate, str)


def test_a_grid_is_confirmed_as_a_grid_on_unused_seeds(lab):
    sweep = confirmation(lab.toggles(seeds=[0, 4]))
    assert sweep.axes == {"model.ple": [False, True], "model.qk_norm": [False, True], "model.dropout": [0, 0.1]}
    assert [spec.config.seed for spec in sweep.specs] == [5] * 8 + [6] * 8 + [7] * 8
    assert (sweep.folder, sweep.question.given) == (lab.folder.with_name("sweep_confirm"), {})


def test_tuned_levels_are_pinned_for_confirmation(lab):
    sweep = confirmation(lab.rates(tuned=["optim.lr"]))
    found = [(spec.config.model.qk_norm, spec.config.optim.lr, spec.config.seed) for spec in sweep.specs]
    assert found == [(*arm, seed) for seed in (3, 4, 5) for arm in ((False, 0.01), (True, 0.1))]
    assert not sweep.tuned


def test_a_users_text_is_not_interpolated_on_confirmation(lab):
    paths = ["/${HOME}/a,b.txt", "/dir\\${x}.txt", "/${ open"]
    sweep = confirmation(lab.sweep({"data.path": paths}, lambda *_: 2))
    assert [spec.config.data.path for spec in sweep.specs[:3]] == sweep.axes["data.path"] == paths
