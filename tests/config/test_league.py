import pytest

from lm.config.expand import expand
from lm.plugins.catalog import built_in_ideas

PLUGIN = """
import lm, torch

@lm.idea
def halved(model, by: float = 2.0):
    model.norm.weight.data /= by

@lm.optimizer
def plain(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr)
"""


def arms_of(*words):
    return {cell.arm["arm"]: cell.config for cell in expand(["experiment=league", "seed=0", *words]).specs}


def test_the_league_has_one_arm_for_each_built_in_idea_about_the_layers():
    arms = arms_of()
    elsewhere = "counts", "recent", "input_noise", "weight_average"
    assert list(arms) == ["baseline", "ple", "qk_norm", *(name for name in built_in_ideas() if name not in elsewhere)]
    assert all(list(config.ideas) == [name] * (name in built_in_ideas()) for name, config in arms.items())


def test_a_plug_in_joins_with_one_argument(write):
    arms = arms_of(f"plugins={write('mine.py', PLUGIN)}")
    assert [name for name, config in arms.items() if "halved" in config.ideas] == ["halved"]
    assert [name for name, config in arms.items() if config.optim.name == "plain"] == ["plain"]


@pytest.mark.parametrize("word", ["ablation.arms.mine=[ideas.halved.by=3]", "ideas.halved.by=3"])
def test_an_idea_that_is_already_named_gets_no_second_arm(write, capsys, word):
    arms = arms_of(f"plugins={write('mine.py', PLUGIN)}", word)
    assert "halved" not in arms
    assert ("halved is set outside the arms" in capsys.readouterr().err) == ("mine" not in arms)
