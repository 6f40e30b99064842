"""One folder holds one question. The sweeps here are planned and recorded, but only the last test trains."""

import json
import shutil
from pathlib import Path

import pytest
from reporting.conftest import planted_result

import lm
from lm.config.expand import expand
from lm.launch.planning.plan import Plan
from lm.launch.sweep_folder import claim_folder
from lm.reporting import analyse
from lm.storage.sweep_record import read_sweep_record
from lm.training.job import planned_corpus, record_start

PLE = "model.ple=false,true seed=0"
ARMS = "ablation.arms.plain=[] ablation.arms.ple=[model.ple=true]"
IDEA = "import lm\n@lm.idea\ndef mine(model, start: float = {}):\n    next(model.parameters()).data.add_(start)\n"


@pytest.fixture
def ask(small):
    def ask(words):
        """Returns the name of the sweep's folder."""
        plan = Plan(expand([*small, *words.split()]), words)
        with claim_folder(plan) as home:
            for job in [] if "run.dry" in words else plan.jobs:
                record_start(job, planned_corpus(job), 0)
                job.folder.write(planted_result(2, steps=8, val_loss=2))
                home.write_record(plan)
        return home.folder.name

    return ask


def jobs(name="default"):
    return [(*job.levels.values(), job.seed) for job in read_sweep_record(Path("runs", name)).jobs]


@pytest.mark.parametrize(
    ("first", "second", "folder"),
    [
        (PLE, "model.qk_norm=false,true", "default-qk_norm"),
        (PLE, f"{PLE} train.steps=4", "default-steps_4"),
        (PLE, f"{PLE} data.max_tokens=2000", "default-text"),
        (f"{PLE} model.qk_norm=false,true", PLE, "default-ple"),
        ("model.d_ff=32,64", "model.d_ff=96,128 optim.lr=0.003", "default-lr_0.003"),
        (ARMS, "ablation.arms.plain=[] ablation.arms.ple=[model.ple=true,model.d_ff=32]", "default-d_ff_32"),
        ("model.ple=false,true seed=auto", PLE, "default-fixed_seeds"),
    ],
)
def test_another_question_gets_a_folder_of_its_own_and_finds_it_again(ask, capsys, first, second, folder):
    assert ask(first) == "default"
    before = Path("runs/default/sweep.json").read_bytes()
    assert ask(f"{second} run.dry=true") == folder
    assert not Path("runs", folder).exists()
    assert f"a folder of its own: runs/{folder}" in capsys.readouterr().out
    assert [ask(second), ask(second), ask(f"{second} seed=7")] == [folder] * 3
    assert Path("runs/default/sweep.json").read_bytes() == before
    assert ask(first) == "default"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (PLE, "model.ple=false,true seed=1", [(False, 0), (False, 1), (True, 0), (True, 1)]),
        ("model.d_ff=64,32", "model.d_ff=96", [(64, 0), (32, 0), (96, 0)]),
        ("model.d_ff=64,32", "model.d_ff=96,64", [(96, 0), (64, 0), (32, 0)]),
        ("optim=muon,adamw", "optim=adamw seed=1", [("muon", 0), ("adamw", 0), ("adamw", 1)]),
        (ARMS, "ablation.arms.wide=[model.d_ff=256]", [("plain", 0), ("ple", 0), ("wide", 0)]),
        (ARMS, "ablation.arms.base=[] ablation.arms.qk=[model.qk_norm=true]", [("base", 0), ("qk", 0), ("ple", 0)]),
        (f"{PLE} tokenizer.add_roles=false", PLE, [(False, 0), (True, 0)]),  # as under a release's defaults
        (PLE, "model.ple=false,true seed=auto", [(ple, seed) for seed in range(3) for ple in (False, True)]),
    ],
)
def test_more_seeds_or_arms_add_to_the_folder(ask, first, second, expected):
    assert [ask(first), ask(second)] == ["default"] * 2
    assert jobs() == expected
    is_new_arm = {job[0] for job in expected} & {96, "wide", "qk"}
    assert bool(read_sweep_record(Path("runs/default")).extended) == bool(is_new_arm)


def test_a_warm_up_that_lm_shortened_makes_no_other_question(ask, small):
    small.remove("optim.warmup=2")
    assert [ask("train.steps=4,8"), ask("train.steps=12"), ask("train.steps=4,8")] == ["default"] * 3


def test_an_edited_idea_keeps_its_earlier_runs_and_finds_them_again(ask):
    def edited():
        return [job.edited for job in read_sweep_record(Path("runs/default")).jobs]

    Path("mine.py").write_text(IDEA.format(0.1))
    ask("plugins=mine.py ideas.mine=false,true seed=0,1")
    Path("mine.py").write_text(IDEA.format(0.5))
    assert ask("plugins=mine.py ideas.mine=false,true seed=0") == "default"
    assert jobs() == [(False, 0), (False, 1), (True, 0), (True, 0), (True, 1)]
    assert edited() == [False, False, True, False, True]
    report = analyse(Path("runs/default"), planned_only=True)
    assert [arm.label for arm in report.arms.values()] == ["mine=false", "mine=v1", "mine=v2"]

    Path("mine.py").write_text(IDEA.format(0.1))
    ask("plugins=mine.py ideas.mine=false,true seed=0")
    assert (edited(), len(list(Path("runs/default").glob("*/manifest.json")))) == (
        [False, False, True, False, False],
        5,
    )
    assert [version.is_latest for version in analyse(Path("runs/default")).versions] == [True, False]


def test_a_new_level_of_an_ideas_option_shares_the_baseline(ask):
    Path("mine.py").write_text(IDEA.format(0.1))
    for starts in "1,2", "3":
        assert ask(f"plugins=mine.py ideas.mine=false,true ideas.mine.start={starts}") == "default"
    assert jobs() == [(False, 1, 0), (True, 1, 0), (True, 3, 0), (True, 2, 0)]


def test_a_sweep_that_is_only_starting_holds_its_folder_until_it_ends(ask, small):
    with claim_folder(Plan(expand([*small, *PLE.split()]), PLE)):
        assert ask("model.qk_norm=false,true run.dry=true") == "default-qk_norm"
    assert ask("model.qk_norm=false,true") == "default"


def test_each_question_keeps_its_report_and_the_baseline_is_copied(small, capsys):
    def files():
        return [Path("runs/default", name).read_bytes() for name in ("report.json", "sweep.json", "confirm.yaml")]

    lm.sweep(*small, *PLE.split())
    before = files()
    assert lm.sweep(*small, "model.qk_norm=false,true").folder == Path("runs/default-qk_norm")
    assert "copied from runs/default/" in capsys.readouterr().out
    assert files() == before

    # As a release stored it, and in a project that has moved.
    record = json.loads(before[1])
    del record["earlier_commands"], record["asked_name"]
    Path("runs/default/sweep.json").write_text(json.dumps(record))
    shutil.move("runs", "moved")
    results = lm.sweep(*small, "model.ple=false,true", "seed=1", "run.root=moved")
    assert (results.folder, list(results.effects.seeds)) == (Path("moved/default"), [2])
