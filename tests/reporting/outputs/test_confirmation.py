"""confirm.yaml, read back by the code that reads any experiment, gives the arms that it was written for."""

from dataclasses import asdict, replace

import pytest

from lm.config.expand import expand
from lm.keys import hashable
from lm.reporting import analyse
from lm.reporting.outputs.confirm import write_confirmation
from lm.schema import settings_of
from lm.storage.identity import arm_settings
from lm.storage.sweep_record import PlannedJob, SweepRecord

PLUGIN = """
import lm

@lm.idea
def gate(model, start: float = 0.0, where: str = "all"):
    pass

@lm.idea
def plain(model):
    pass

@lm.optimizer
def mine(model, lr, beta: float = 0.9):
    pass
"""


def arms(request):
    found = (arm_settings(settings_of(cell.config)) | {"seed": None} for cell in request.specs)
    return {frozenset((key, hashable(value)) for key, value in settings.items()) for settings in found}


def comparisons(report):
    return sorted(len(effect.pairs) for effect in report.effects)


def plant(lab, request, record=True):
    jobs = []
    for cell in request.specs:
        run = lab.run(lab.noisy(2, 0), choices=cell.choices, arm=cell.arm.get("arm"))
        run.write_config(asdict(cell.config))
        jobs.append(PlannedJob(cell.arm, cell.config.seed, run.path.name, None))
    if record:
        SweepRecord("", request.axes, request.tuned, jobs, request.question).write(lab.folder)
    return analyse(lab.folder)


@pytest.mark.parametrize(
    "words",
    [
        "ideas.gate=false,true ideas.gate.start=0,1 model.ple=false,true",
        "ideas.gate=true,false ideas.gate.start=0.5 ideas.plain=true ablation.metric=best ablation.margin=0",
        "ideas.plain=false,true model=tiny,micro ablation.by=model ablation.ladder=[0.5,1,2]",
        "ablation.arms.a=[train.flops=1e9] ablation.arms.b=[ideas.gate.where='1',optim=mine] ablation.arms.c=[]",
        "ideas.gate.where='a,b','1'",
        "optim=mine optim.options.beta=0.5,0.8",
        "optim=muon,mine model.ple=false,true ablation.by=optim",
        "callbacks=none,early_stopping train.epochs=1,4 ablation.by=train.epochs",
        "ablation.arms.a=[] ablation.arms.b=[ideas.plain=true] train.epochs=1,4",
        "ablation.arms.a=[] ablation.arms.b=[optim=mine] model.ple=false,true ablation.by=arm",
        "model=tiny,micro ideas.gate=false,true",
    ],
)
def test_the_same_arms_and_question_come_back(lab, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PLUGIN)
    asked = expand(["plugins=mine.py", *words.split()])
    report = plant(lab, asked)
    write_confirmation(report, lab.folder)
    again = expand([f"experiment={lab.folder / 'confirm.yaml'}"])
    assert (arms(again), again.question) == (arms(asked), asked.question)
    assert {cell.config.seed for cell in again.specs} == {1, 2, 3}

    lab.folder = tmp_path / "confirmed"
    assert comparisons(plant(lab, again)) == comparisons(report)

    lab.folder = tmp_path / "without a record"
    unplanned = plant(lab, asked, record=False)
    assert comparisons(unplanned) == comparisons(report)


@pytest.mark.parametrize(
    "axis", ["optim=mine optim.lr=0.1,0.2,0.3", "optim=muon,adamw,mine", "train.epochs=1 model=micro,mini,tiny"]
)
def test_the_best_try_and_its_baseline_come_back(lab, tmp_path, monkeypatch, axis):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PLUGIN)
    asked = expand(["plugins=mine.py", *axis.split()])
    scores = iter([2, 2.1, 1.9])
    monkeypatch.setattr(lab, "noisy", lambda *_: next(scores))
    record = plant(lab, asked).record
    replace(record, extended=list(asked.axes)).write(lab.folder)
    write_confirmation(analyse(lab.folder), lab.folder)
    again = expand([f"experiment={lab.folder / 'confirm.yaml'}"])
    assert arms(again) == arms(replace(asked, specs=asked.specs[::2]))
