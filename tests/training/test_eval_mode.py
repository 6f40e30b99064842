"""An optimizer with eval() and train() trains at one point, and is scored and saved at another."""

import signal
from pathlib import Path

import pytest
import torch
from helpers import losses_of, same_weights, train, weights_of

from lm.storage.checkpoint import load_checkpoint

# Schedule-free SGD (Defazio et al. 2024): z takes the steps, x is its mean, and gradients are taken between the two.
PLUGIN = """
import lm, torch

class ScheduleFree(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr, "steps": 0, "training": False})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            assert group["training"]
            group["steps"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                state["z"] = state.get("z", weight) - group["lr"] * weight.grad
                state["x"] = state.get("x", weight).lerp(state["z"], 1 / group["steps"])
                weight.copy_(state["z"].lerp(state["x"], 0.7))

    @torch.no_grad()
    def move(self, training, share):
        for group in self.param_groups:
            for weight in group["params"]:
                if group["training"] != training and self.state[weight]:
                    weight.lerp_(self.state[weight]["z"], share)
            group["training"] = training

    def eval(self):
        self.move(False, 1 - 1 / 0.7)

    def train(self):
        self.move(True, 1 - 0.7)

@lm.optimizer
def schedule_free(model, lr=1.0):
    return ScheduleFree(model.parameters(), lr)

@lm.idea
def latest(model):
    model.average_weights(lambda step, progress: 1 - 1e-6)
"""


@pytest.mark.parametrize("averaged", ["false", "true"])
def test_the_weights_of_eval_are_scored_and_saved_and_a_resume_is_exact(small, in_step, averaged):
    Path("free.py").write_text(PLUGIN)
    words = *small, "plugins=free.py", "optim=schedule_free", f"ideas.latest={averaged}", "train.eval_every=8"
    whole = train(*words, "run.name=whole")
    saved = load_checkpoint(whole.checkpoint("last"))
    embedding = saved["optimizer"]["parts"][0]["state"][0]
    torch.testing.assert_close(weights_of(whole)["embedding.weight"], embedding["x"])
    assert not torch.allclose(saved["unaveraged"]["embedding.weight"], embedding["x"], atol=1e-4)

    in_step(5, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        train(*words)
    assert same_weights(resumed := train(*words), whole)
    assert losses_of(resumed) == losses_of(whole)
