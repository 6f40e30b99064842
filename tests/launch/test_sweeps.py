import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from helpers import alive, as_soon_as, job_of, kill_job, losses_of, runs_in, start, train, wait_until
from wandb_files import metric_names, read_offline_runs

import lm
from lm.config.expand import expand
from lm.errors import UserError
from lm.launch.planning.plan import Plan
from lm.launch.running.launchers import free_slot, read_launcher
from lm.reporting.outputs.wandb_dashboard import build_workspace
from lm.reporting.pages.document import compact
from lm.train import main
from lm.training.measuring import Stopwatch

GRID = "-m", "model.ple=false,true", "seed=0,1"


def report(name="default"):
    return json.loads(Path("runs", name, "report.json").read_text(encoding="utf-8"))


def stamps(name="default"):
    return {file: file.stat().st_mtime_ns for file in Path("runs", name).glob("*/result.json")}


def training_runs():
    return [run for run in runs_in("runs/default") if run.status() == "unfinished" and run.metrics()]


@pytest.mark.integration
@pytest.mark.real("launcher", "figures")
def test_a_sweep_ends_in_a_verdict_and_grows_by_its_new_jobs_only(small, text_folder, capsys):
    main([*small, *GRID, "wandb.mode=offline"])
    [effect], before = report()["effects"], stamps()
    scores = {
        (run.config()["model"]["ple"], run.config()["seed"]): run.result().val_bpb for run in runs_in("runs/default")
    }
    assert (effect["factor"], effect["baseline"], effect["level"], effect["seeds"]) == ("model.ple", False, True, 2)
    assert effect["difference"] == pytest.approx(sum(scores[True, seed] - scores[False, seed] for seed in (0, 1)) / 2)
    assert "[4/4] ple=true seed=1" in capsys.readouterr().out

    logged = read_offline_runs(Path("runs/default"))
    jobs = [run for run in logged if run.job_type == "train"]
    assert (len({run.id for run in logged}), len(jobs), {run.group for run in logged}) == (5, 4, {"default"})
    assert {(run.config["arm"], run.config["factors"]["model_ple"]) for run in jobs} == {
        ("ple=false", False),
        ("ple=true", True),
    }
    for run in jobs:
        assert metric_names(build_workspace(Path("runs/default"))) <= run.history[-1].keys()

    main([*small, *GRID, "seed=0,1,2", f"data.path={shutil.copytree(text_folder, 'moved')}"])
    assert "4 already finished, 2 to run" in capsys.readouterr().out
    assert before.items() < stamps().items()
    assert [effect["seeds"] for effect in report()["effects"]] == [3]
    assert train(*small, "model.ple=true", "seed=1", "run.name=alone").result().val_bpb == scores[True, 1]


@pytest.mark.slow
def test_stopped_and_killed_sweeps_end_as_one_left_alone(small):
    arguments = *small, *GRID, "train.steps=60", "train.save_every=5"
    for send, status in (
        (lambda pid: os.killpg(pid, signal.SIGINT), 130),
        (lambda pid: os.killpg(pid, signal.SIGKILL), -9),
    ):
        done, process = len(stamps()), start(*arguments)
        wait_until(lambda done=done: len(stamps()) > done and training_runs(), process)
        family = process.children(recursive=True)
        send(process.pid)
        output = process.communicate()[0]
        assert process.returncode == status, output
        assert "Traceback" not in output
        assert status < 0 or not alive(family)
    main(list(arguments))
    main([*arguments, "run.root=other", "run.jobs=2"])
    assert [losses_of(run) for run in runs_in("runs/default")] == [losses_of(run) for run in runs_in("other/default")]
    assert report()["effects"] == report("../other/default")["effects"]


@pytest.mark.integration
@pytest.mark.real("launcher")
def test_a_killed_job_is_shown_and_tried_again_and_a_diverged_one_is_not(small, capsys):
    arguments = *small, "-m", "optim.lr=0.02,1e30,0.01", "train.steps=100"
    with as_soon_as(training_runs, kill_job), pytest.raises(SystemExit, match="1"):
        main(list(arguments))
    output = "".join(capsys.readouterr())
    assert output.index("FAILED") < output.index("diverged at step") < output.index("[3/3]")
    assert "1 of 3 jobs failed" in output
    assert [run["status"] for run in report()["runs"]] == ["crashed", "diverged", "finished"]
    main(list(arguments))
    assert "1 to try again, 1 already diverged, 1 already finished" in capsys.readouterr().out
    assert sorted(run.status() for run in runs_in("runs/default")) == ["diverged", "finished", "finished"]


def test_a_dry_run_lists_skipped_devices_and_writes_nothing(small, capsys):
    main([*small, "-m", "hardware=cpu,gpu,mps", "run.dry=true"])
    output = capsys.readouterr().out
    assert "Skipped hardware=" in output
    assert "would take about" in output
    assert not Path("runs").exists()


@pytest.mark.parametrize("device", ["hardware=gpu", "hardware=mps"])
@pytest.mark.parametrize("words", [[], ["-m", "model.ple=false,true"]])
def test_a_dry_run_plans_for_a_device_that_is_not_there(small, capsys, words, device):
    main([*small, *words, device, "run.dry=true"])
    jobs = [job_of(*small, f"model.ple={ple}") for ple in ([False, True] if words else [False])]
    assert f"{compact(sum(job.flops for job in jobs))} FLOPs" in capsys.readouterr().out
    assert not Path("runs").exists()


@pytest.mark.integration
def test_a_dry_run_says_what_it_could_show_from_an_earlier_sweep(small, capsys):
    def dry(*words):
        main(["-m", *small, "model.qk_norm=false,true", "run.dry=true", *words])
        return capsys.readouterr().out

    def least(*words):
        return [*map(float, re.findall(r"detect a difference of (\S+) .* those of runs/earlier", dry(*words)))]

    assert "is not known until a sweep has run" in dry("seed=0,1,2")
    assert not Path("runs").exists()
    report = lm.sweep(*small, "model.ple=false,true", "seed=0,1,2", "run.name=earlier")
    assert report.effects.covers_text.all()
    assert "The answer holds for 0.21 passes over the text" in (report.folder / "report.md").read_text(encoding="utf-8")
    half_width = report.effects.high[0] - report.effects.difference[0]
    assert 1.5 * half_width > least("seed=0,1,2")[0] > half_width > least("seed=0,1,2,3,4,5,6,7,8,9")[0] / 4
    assert least("seed=0,1,2") > least("seed=0,1,2,3,4")
    assert "is not known until a sweep has run" in dry("seed=0,1,2", "data.val_fraction=0.4")


@pytest.mark.parametrize(
    ("words", "timed"),
    [([], 1), (["ablation.ladder=[0.5,2]"], 1), (["model.d_model=256", "train.batch_size=4096"], 0)],
)
def test_a_dry_run_trains_nothing_and_times_one_quick_job_at_most(small, capsys, monkeypatch, words, timed):
    watched, start_watch = [], Stopwatch.__init__
    monkeypatch.setattr("lm.launch.running.launchers.launch", lambda *_: pytest.fail("A job was started."))
    monkeypatch.setattr(Stopwatch, "__init__", lambda *given: watched.append(start_watch(*given)))
    main(["-m", *small, "model.n_layers=2,3,4", "seed=0,1", "run.dry=true", *words])
    assert "would take about" in capsys.readouterr().out
    assert len(watched) == timed


@pytest.mark.parametrize("device", ["auto", "mps"])
def test_a_cluster_takes_only_a_cpu_or_a_gpu(small, capsys, device):
    with pytest.raises(SystemExit, match="1"):
        main(["-m", *small, "seed=0,1", f"hardware={device}", "hydra/launcher=submitit_slurm", "run.dry=true"])
    assert "cpu or gpu for jobs that go to a cluster" in capsys.readouterr().err


def test_two_jobs_never_share_a_folder(small):
    def folders(*arguments):
        plan = Plan(expand([*small, *arguments]), "")
        return {job.label: job.folder.path for job in plan.jobs}

    assert len(set(folders("ablation.arms={a:{},b:{}}", "train.eval_every=1,2", "seed=0,0").values())) == 4
    assert folders("hardware.threads=1,2") == folders("hardware.threads=2,1")
    assert folders("ablation.arms={a:{}}").items() < folders("ablation.arms={b:{train.recompute:true},a:{}}").items()


def test_gpu_jobs_for_slurm_are_planned_without_a_gpu(small):
    request = expand([*small, "hardware=gpu", "hardware.precision=auto", "hydra/launcher=submitit_slurm"])
    [job] = Plan(request, "", elsewhere=read_launcher(request.launcher_overrides).on_cluster).jobs
    assert (job.hardware.device, job.config.hardware.precision) == ("cuda", "bf16")


@pytest.mark.integration
@pytest.mark.real("launcher")
def test_jobs_side_by_side_all_save_and_stop(small):
    interrupt = as_soon_as(lambda: len(training_runs()) == 2, lambda: os.kill(os.getpid(), signal.SIGINT))
    with interrupt, pytest.raises(SystemExit, match="130"):
        main([*small, "-m", "seed=0,1,2", "train.steps=100000", "train.eval_every=100000", "run.jobs=2"])
    assert [run.checkpoint("last").exists() for run in runs_in("runs/default")] == [True, True]


def test_run_jobs_is_bounded_by_the_jobs_and_the_cores(small, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 4)
    monkeypatch.setattr("lm.launch.running.launchers.BYTES_FOR_A_JOB", 1)
    cases = {("auto", "seed=range(9)"): 4, ("auto", "seed=0,1"): 2, (3, "seed=range(9)"): 3}
    for (wanted, *words), expected in (cases | {("auto", "seed=range(9)", "hardware.threads=2"): 2}).items():
        assert read_launcher([], wanted).side_by_side(Plan(expand([*small, *words]), "").jobs) == expected
    with pytest.raises(UserError, match="Leave one out"):
        read_launcher(["hydra/launcher=joblib"], 2)


def test_jobs_side_by_side_get_different_gpu_slots(tmp_path):
    with free_slot(tmp_path, 2) as first, free_slot(tmp_path, 2) as second:
        assert (first, second) == (0, 1)
    with free_slot(tmp_path, 2) as again:
        assert again == 0


@pytest.mark.slow
def test_submitit_runs_the_jobs(small):
    launcher = "hydra/launcher=submitit_local", "hydra.job.chdir=true"
    process = start(*small, "-m", "seed=0,1", *launcher, "run.name=実験 (1)")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert losses_of(runs_in("runs/実験 (1)")[1]) == losses_of(train(*small, "seed=1"))


@pytest.mark.slow
def test_joblib_runs_jobs_side_by_side_and_stops_them_all(small):
    arguments = *small, "-m", "seed=0,1,2", "train.steps=100000", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    process = start(*arguments, "train.eval_every=100000")
    wait_until(lambda: len(training_runs()) == 2, process)
    family = process.children(recursive=True)
    process.terminate()
    output = process.communicate()[0]
    assert process.returncode == 143, output
    assert "Traceback" not in output
    assert not alive(family)
    assert [run.checkpoint("last").exists() for run in runs_in("runs/default")] == [True, True]
