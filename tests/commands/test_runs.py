"""`lm runs`, choosing a RUN, and --json."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import config_of
from reporting.conftest import Lab

import lm
from lm import cli, train
from lm.storage.folder import RunFolder
from lm.storage.sweep_record import read_sweep_record

FORMATS = Path(__file__).parents[1] / "formats"
NOISY_IDEA = """
import os, lm, torch
print("loading")
os.write(1, b"loading")

@lm.idea
def noisy(model):
    torch.nn.init.zeros_(next(model.blocks.parameters()))
"""


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """run1 to run3 on one text, and run4 on another."""
    monkeypatch.chdir(tmp_path)
    lab = Lab(Path("runs"))
    lab.run(2.0, 0, {"data.path": str(tmp_path / "a.txt")}, under="a")
    lab.run(1.9, 1, {"model.ple": True, "optim.lr": 0.1, "optim.clip": float("inf")}, under="a")
    lab.run(2.1, 2, {"ideas.mine": True, "ideas.mine.size": 3}, under="b", choices={"optim": "adamw"})
    lab.run(1.0, 0, under="b", val_fingerprint="other", created="2025-03-04T12:00:00+00:00")
    return lab


def numbers(command, *flags):
    return [int(Path(row["folder"]).name[3]) for row in json.loads(command("runs", "--json", *flags))]


def refusal(capsys, main, *words):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1"):
        main(list(map(str, words)))
    printed = capsys.readouterr()
    assert not printed.out
    return printed.err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [2, 1, 3, 4]),
        ("--reverse", [3, 1, 2, 4]),
        ("--sort date --reverse", [4, 3, 2, 1]),
        ("--sort ideas.mine.size", [3, 2, 1, 4]),
        ("--where model.ple=true", [2]),
        ("--where optim.lr=1e-1", [2]),
        ("--where optim=muon --where val_bpb>1.5", [2, 1]),
        ("--where ideas.mine=false --where seed!=1,2", [4, 1]),
        ("--where ideas.mine.size>=3", [3]),
        ("--where parameters<1e6 --where folder=*/b/*", [4, 3]),
        ("--where data.path=a.txt", [1]),
        ("--where optim.betas=[0.9,0.95] --where date>2025-01", [4]),
        ("--where status=failed", []),
    ],
)
def test_runs_are_filtered_and_sorted_by_any_key(lab, command, flags, expected):
    assert numbers(command, *flags.split()) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--where model.plee=true", "Did you mean model.ple?"),
        ("--sort lr", "Did you mean optim.lr?"),
        ("--where val_bpb", "in quotes"),
        ("--where val_bpb<low", "needs a number"),
        ("--where date>yesterday", "needs a date"),
        ("nowhere", "nowhere is not a folder"),
    ],
)
def test_bad_input_gets_one_line(lab, capsys, flags, expected):
    [line] = refusal(capsys, cli.main, "runs", *flags.split()).splitlines()
    assert expected in line


def test_scores_on_other_text_or_tokens_are_kept_apart(lab, command, capsys):
    trained = dict.fromkeys(["val_loss_trained", "val_bpb_trained", "best_val_bpb_trained"], 0.5)
    lab.run(2.5, 0, {"loss.ignore_roles": ["user"]}, result=trained)
    *tables, caution = command("runs").split("\n\n")
    scores = [[line[:3] for line in table.splitlines() if " finished " in line] for table in tables]
    assert scores == [["1.9", "2.0", "2.1"], ["1.0"], ["0.5"]]
    assert "without the tokens of user" in tables[2]
    assert "compare only within a table" in caution
    frame = lm.runs()
    assert "Scores compare only" in capsys.readouterr().err
    assert frame.val_bpb.tolist() == [1.9, 2.0, 2.1, 1.0, 2.5]
    assert frame["ideas.mine"].tolist() == [False, False, True, False, False]


def test_a_table_has_columns_only_for_the_measures_of_its_own_runs(lab, command):
    lab.run(2.5, 0, val_fingerprint="sources", result={"val_bpb_by_source": {"a.txt": 2.0, "b.txt": 3.0}})
    assert command("runs").count("val_bpb_by_source.a.txt") == 1


def test_a_row_shows_what_differs_but_not_what_a_preset_sets(tmp_path, command):
    lab = Lab(tmp_path)
    lab.run(2.0, 0, {"model.n_layers": 2})
    lab.run(2.1, 0, {"model.n_layers": 9, "model.ple": True}, choices={"model": "big"}, command="model.ple=true")
    assert [line.partition("-seed0")[2].split() for line in command("runs", tmp_path).splitlines()[2:]] == [
        ["model=tiny", "model.ple=false"],
        ["model=big", "model.ple=true"],
    ]


def test_versions_of_an_idea_are_told_apart(tmp_path, command):
    lab = Lab(tmp_path)
    for version in "first", "second":
        lab.run(2.0, 0, {"ideas.mine": True}, definitions={"ideas.mine": version})
    printed = command("runs", tmp_path)
    assert printed.count("code.ideas.mine=first") == printed.count("code.ideas.mine=second") == 1


def test_runs_without_a_score_and_those_of_earlier_releases_are_listed_as_such(tmp_path, command):
    lab = Lab(tmp_path)
    expected = {lab.run(status).path: status for status in ("diverged", "failed", "unfinished")}
    expected[lab.run(float("nan")).path] = "diverged"
    for name in "config.yaml", "manifest.json", "result.json":
        run = lab.run(2.0)
        (run.path / name).write_text("{cut short")
        expected[run.path] = "damaged"
    RunFolder(tmp_path / "early").note_failure(MemoryError("\x1b[2J"))
    expected[tmp_path / "early"] = "failed"
    rows = json.loads(command("runs", tmp_path, "--json"), parse_constant=pytest.fail)
    assert {Path(row["folder"]): (row["status"], row["val_bpb"]) for row in rows} == {
        path: (status, None) for path, status in expected.items()
    }
    printed = command("runs", tmp_path)
    assert all(str(path) in printed for path in expected)
    assert "\x1b" not in printed

    released = lm.runs(FORMATS).set_index("folder")
    for file in FORMATS.glob("*/sweep/finished/result.json"):
        assert released.val_bpb[str(file.parent)] == json.loads(file.read_bytes())["val_bpb"]
    assert set(released.status) == {"finished", "unfinished", "failed"}
    assert released.note[str(FORMATS / "v1/sweep/stopped")] == "Made by lm 0.1.0."


@pytest.mark.parametrize(
    "text", ["a: &x [1]\nb: *x\n", "a: {\nb: 1}\n", "# note\n---\na: |\n  one\n\n  two\nb:\n- 1\n"]
)
def test_a_config_read_in_sections_is_the_same_config(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text + "seed: 0\n")
    RunFolder(tmp_path).config()["a"] = "changed"
    assert RunFolder(tmp_path).config().items() >= yaml.safe_load(text).items()


@pytest.mark.integration
def test_listing_needs_no_heavy_library(lab):
    heavy = "{'torch', 'numpy', 'scipy', 'pandas', 'hydra', 'matplotlib'}"
    script = f"import sys, lm.cli; lm.cli.main(['runs']); assert not {heavy} & set(sys.modules)"
    assert b"1.9000" in subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout


@pytest.mark.parametrize("given", ["runs/a", "runs/a/run*", "runs/a/run1-seed0 runs/a/run2-seed1"])
@pytest.mark.parametrize(
    "words",
    [
        "lm generate RUN",
        "lm eval RUN --json",
        "lm export RUN --to hf --out hf",
        "train.init_from=RUN data=sotu",
        "run.resume=RUN",
        "run.extend=RUN train.steps=400",
        "--config RUN seed=3",
    ],
)
def test_several_runs_get_a_list_and_no_pick(lab, capsys, words, given):
    words = words.replace("RUN", given).split()
    message = refusal(capsys, cli.main, *words[1:]) if words[0] == "lm" else refusal(capsys, train.main, *words)
    offered = [(line.split()[0], Path(line.split()[5]).name) for line in message.splitlines() if " finished " in line]
    assert offered == [("1.9000", "run2-seed1"), ("2.0000", "run1-seed0")]


def test_the_list_is_short_and_has_each_text(lab, capsys):
    for seed in range(20):
        lab.run(1.5, seed)
    with pytest.raises(lm.UserError, match=r"There are 14 more\. See them with: lm runs runs$") as error:
        lm.load("runs")
    assert "run4-seed0" in str(error.value)
    assert "1.9000" in refusal(capsys, train.main, "--config", "runs/a/*/config.yaml")
    assert "1.9000" in refusal(capsys, train.main, *(f"run.resume={path}" for path in Path("runs/a").glob("run*")))


def test_a_really_trained_run_is_listed_with_its_score(trained_run, command):
    score = trained_run.result().val_bpb
    assert f"{score:.4f} finished" in " ".join(command("runs", trained_run.path.parent).split())
    assert lm.runs(trained_run.path.parent).score.tolist() == [score]


def test_a_pattern_with_one_match_is_that_run(trained_run, tmp_path, command, capsys):
    run = Path(shutil.copytree(trained_run.path, tmp_path / "only[1]"))
    pattern = tmp_path / "only*"
    assert command("generate", pattern, "--seed", 1) == command("generate", run, "--seed", 1)
    assert config_of(f"train.init_from={pattern}", "data=sotu").train.init_from == str(run)
    assert config_of(f"run.resume={pattern}").run.resume == str(run)
    assert config_of(f"run.extend={pattern}", "train.steps=90").run.extend == str(run)
    train.main(["--config", str(pattern), "--cfg", "job"])
    assert yaml.safe_load(capsys.readouterr().out)["train"]["steps"] == 60
    assert "last.ckpt" in refusal(capsys, cli.main, "generate", pattern / "checkpoints/*")


def test_json_is_all_that_a_sweep_and_a_report_print(small, capfd):
    Path("noisy.py").write_text(NOISY_IDEA)
    train.main(["-m", *small, "ideas.noisy=false,true", "plugins=[noisy.py]", "--json"])
    printed = capfd.readouterr()
    assert json.loads(printed.out) == json.loads(Path("runs/default/report.json").read_bytes())
    assert "bits per byte" in printed.err
    assert "--json" not in read_sweep_record(Path("runs/default")).command
    cli.main(["report", "runs/default", "--json"])
    assert json.loads(capfd.readouterr().out) == json.loads(Path("runs/default/report.json").read_bytes())


@pytest.mark.parametrize("words", ["", "-m run.dry=true", "-m --cfg job"])
def test_json_is_refused_where_there_is_no_report(capsys, words):
    assert "--json prints a sweep's report" in refusal(capsys, train.main, *words.split(), "--json")
