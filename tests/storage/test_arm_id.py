import pickle

from lm.storage.records import ArmId
from lm.storage.sweep_record import PlannedJob, SweepRecord, read_sweep_record

WIDE = ArmId({"arm": "wide", "optim.betas": [0.9, 0.95], "model.ple": False})


def test_an_arm_is_the_same_in_any_order_and_after_any_journey(tmp_path):
    SweepRecord("", {}, [], [PlannedJob(WIDE, 0, "run", None)]).write(tmp_path)
    reordered = ArmId({"model.ple": False, "optim.betas": (0.9, 0.95), "arm": "wide"})
    assert len({WIDE, reordered, pickle.loads(pickle.dumps(WIDE)), read_sweep_record(tmp_path).jobs[0].levels}) == 1
    assert WIDE.at({"model.ple": True}) != WIDE
    assert WIDE.at({"model.ple": True}).without("model.ple") == WIDE.without("model.ple")


def test_a_label_is_as_short_as_leaves_no_doubt():
    assert WIDE.label == "wide betas=[0.9,0.95] ple=false"
    assert ArmId({"data.path": "a", "tokenizer.path": "b"}).label == "data.path=a tokenizer.path=b"
    assert ArmId({"ideas.gate": False, "ideas.gate.start": 1}).label == "gate=false"
