"""Compiled paths against the same code run eagerly. Compiling is slow, so each test covers much at once."""

from dataclasses import replace

import pytest
import torch
from helpers import config_of, random_ids, small_model

from lm.inference.generation import Sampling, generate_ids
from lm.launch.planning.planner import sketch_job
from lm.ops.devices import can_compile
from lm.training.module import MicroBatch, TrainingModule

pytestmark = [pytest.mark.integration, pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")]


def test_a_compiled_step_has_the_eager_loss_and_gradients_and_repeats_exactly():
    config, ids = config_of("hardware=cpu", "hardware.precision=fp32", "loss.z_loss=0.01"), random_ids(2, 132)
    ids[0, 40] = ids[1, 129] = 0
    targets = ids[:, 1:].masked_fill(ids[:, 1:] < 5, -1)

    def step(compile):
        model = small_model(context=131, ple=True, qk_norm=True, doc_mask=True, dropout=0.1, attn_dropout=0.1)
        module = TrainingModule(model, replace(sketch_job(config)[0], compile=compile))
        loss = module.training_step(MicroBatch(ids[:, :-1], targets, 200.0, dropout_seed=0))
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(step(compile=True), step(compile=False), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(step(compile=True), step(compile=True), atol=0, rtol=0)


def test_compiled_decoding_gives_the_same_tokens():
    model, sampling = small_model(n_layers=1, ple=True), Sampling(max_new_tokens=30, temperature=3, seed=0)
    assert generate_ids(model, [[3, 4]], replace(sampling, compile=True)) == generate_ids(model, [[3, 4]], sampling)
