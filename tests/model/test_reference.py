"""Against what the original implementations computed."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from lm.convert.importing.weights import read_config, rename_weights
from lm.inference.generation import Sampling, generate_ids
from lm.model.init import model_with
from lm.ops.loss import chunked_loss


def named(tensors, prefix):
    return rename_weights({name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)})


@pytest.fixture(params=["micro", "micro_ple_qk_norm", "gpt", "gpt_no_bias"])
def reference(request):
    path = Path(__file__).parents[1] / "reference" / f"{request.param}.safetensors"
    with safe_open(path, "pt") as file:
        config, vocab_size = read_config(json.loads(file.metadata()["config"]))
    tensors = load_file(path)
    return model_with(named(tensors, "weight/"), config, vocab_size), tensors


def assert_matches(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("gradients", [False, True])
def test_logits(reference, gradients):
    model, tensors = reference
    with torch.set_grad_enabled(gradients):  # each has its own attention kernel
        assert_matches(model.logits(model(tensors["ids"])), tensors["logits"])


@pytest.mark.parametrize("chunk_tokens", [5, 1000])
def test_losses_and_gradients(reference, chunk_tokens):
    model, tensors = reference
    z_loss = 0.01 if model.config.arch == "llama" else 0
    loss = chunked_loss(
        model(tensors["ids"]), model.head.weight, tensors["targets"], z_loss=z_loss, chunk_tokens=chunk_tokens
    )
    loss.total.backward()
    assert_matches(loss.cross_entropy, tensors["cross_entropy"])
    assert_matches(loss.total, tensors["loss"])
    assert_matches({name: weight.grad for name, weight in model.named_parameters()}, named(tensors, "grad/"))


def test_greedy_tokens(reference):
    model, tensors = reference
    [expected] = tensors["greedy"].tolist()
    assert generate_ids(model, [expected[:4]], Sampling(max_new_tokens=8, temperature=0)) == [expected[4:]]
