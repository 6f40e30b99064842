"""Each built-in idea against its plain formula, worked out here from the model's weights."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import random_ids, small_model

from lm.ideas.examine import check
from lm.inference.generation import Sampling, generate_ids
from lm.model.config import ModelConfig
from lm.model.init import fresh_model
from lm.plugins.catalog import built_in_ideas

WIDTH, HEADS, SIZE, LAYERS = 16, 2, 8, 2
OUTSIDE_THE_LAYERS = "counts", "recent", "input_noise", "weight_average"
COMPATIBLE = [name for name in built_in_ideas() if name != "relu_squared"]  # it would replace the experts


def perturbed(ideas, **settings):
    model, generator = ideas.applied_to(small_model(**settings)), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model.eval()


def before(x, steps=1):
    return torch.cat((torch.zeros_like(x[:steps]), x[: len(x) - steps]))


def rms(x, gain=1):
    return gain * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def rotated(x):
    angles = torch.arange(len(x))[:, None, None] * 10_000 ** (-torch.arange(0, SIZE, 2) / SIZE)
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack((a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()), -1).flatten(-2)


def plain_logits(idea, weights, ids):
    """The llama family for one row, with the one idea written into it."""

    def w(ending, layer=None):
        start = "" if layer is None else f"blocks.{layer}."
        [found] = [
            v for k, v in weights.items() if k.startswith(start) and k.endswith(ending) and (start or "blocks" not in k)
        ]
        return found

    def normed(x, name, layer):
        if idea != "short_conv":
            return rms(x, w(f"{name}.weight", layer))
        x = rms(x, w(f"{name}.0.weight", layer))
        return x + sum(w(f"{name}.1.weight", layer)[j] * before(x, j) for j in range(4))

    def swiglu(h, start, layer):
        gate, up, down = (w(f"{start}.{name}.weight", layer) for name in ("gate", "up", "down"))
        return (F.silu(h @ gate.T) * (h @ up.T)) @ down.T

    table = w("embedding.0.weight" if idea == "untied_head" else "embedding.weight")
    x = x0 = rms(table[ids]) if idea == "untied_head" else table[ids]
    for i in range(LAYERS):
        if idea == "bigram":
            x = x + w("scale", i) * w("table.weight")[(1_000_003 * before(ids + 1) + ids) % 250]
        if idea == "bigram_rows":
            x = x + w("share", i) * w("table.weight")[(1_000_003 * ids + before(ids + 1)) % 1001]
        if idea == "embedding_shortcut":
            x = w("shares", i)[0] * x + w("shares", i)[1] * x0
        h = normed(x, "attention_norm", i)
        q, k, v = (h @ w("qkv.weight", i).T).view(-1, 3, HEADS, SIZE).unbind(1)
        q, k = rotated(q), rotated(k)
        if idea == "key_offset":
            k = torch.cat((k[..., : SIZE // 2], before(k[..., SIZE // 2 :])), -1)
        if idea == "value_embeddings":
            v = v + w("table.weight", i)[ids].view(-1, HEADS, SIZE)
        if i == 0:
            first_v = v
        elif idea == "value_residual":
            v = (1 - w("share", i)) * v + w("share", i) * first_v
        scores = torch.einsum("thd,shd->hts", q, k) / SIZE**0.5 + torch.full((len(x),) * 2, -torch.inf).triu(1)
        heads = torch.einsum("hts,shd->thd", scores.softmax(-1), v)
        if idea == "gated_attention":
            heads = heads * (h @ w("projection.weight", i).T).sigmoid()[..., None]
        x = x + heads.flatten(1) @ w("attention.out.weight", i).T
        h = normed(x, "feed_forward_norm", i)
        if idea == "relu_squared":
            x = x + (h @ w("up.weight", i).T).clamp(min=0) ** 2 @ w("down.weight", i).T
        elif idea == "mixture_of_experts":
            votes = h @ w("router.weight", i).T
            shares = votes.masked_fill(votes < votes.sort().values[:, -2, None], -torch.inf).softmax(-1)
            x = x + sum(shares[:, e, None] * swiglu(h, f"experts.{e}", i) for e in range(8))
        else:
            x = x + swiglu(h, "feed_forward", i)
    logits = rms(x, w("norm.weight")) @ (w("head.weight") if idea == "untied_head" else table).T
    return 15 * torch.tanh(logits / 15) if idea == "softcap" else logits


@pytest.mark.parametrize("name", [name for name in built_in_ideas() if name not in OUTSIDE_THE_LAYERS])
def test_it_is_its_formula(ideas, name):
    model, ids = perturbed(ideas(name)), random_ids(1, 12)
    expected = plain_logits(name, model.state_dict(), ids[0])
    torch.testing.assert_close(model.predict(ids).logits()[0], expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("names", [*([name] for name in built_in_ideas()), COMPATIBLE], ids="+".join)
def test_it_passes_the_checks_under_both_families(ideas, names):
    for settings in {"ple": True, "doc_mask": True}, {"arch": "gpt2"}:
        found = check(ModelConfig(n_layers=2, d_model=16, n_heads=2, context=24, **settings), 50, 0, ideas(*names))
        assert (found.cacheable, found.warnings) == (True, [])


@pytest.mark.parametrize("names", [["relu_squared"], COMPATIBLE], ids="+".join)
def test_they_pass_the_checks_with_grouped_heads_in_gemma(ideas, names):
    shape = {"n_layers": 2, "d_model": 16, "n_heads": 4, "n_kv_heads": 2, "head_dim": 12, "context": 24}
    found = check(ModelConfig("gemma", ple=True, tied_head=False, **shape), 50, 0, ideas(*names))
    assert found.cacheable
    assert ["the norms that gemma has" in warning for warning in found.warnings] == [True]  # of the feed-forward


def test_together_they_keep_documents_apart_and_decode_padded_rows_as_whole_texts(ideas):
    model, ids = perturbed(ideas(*COMPATIBLE), doc_mask=True), random_ids(1, 12)
    ids[0, 5] = model.eod_id
    torch.testing.assert_close(model(ids), torch.cat((model(ids[:, :5]), model(ids[:, 5:])), 1), atol=1e-4, rtol=0)
    prompts, sampling = [[3, 4, 0, 5, 6], [7]], Sampling(max_new_tokens=20, temperature=2, seed=0)
    cached, model.additions.cacheable = generate_ids(model, prompts, sampling), False
    assert generate_ids(model, prompts, sampling) == cached


def test_input_noise_replaces_its_share_of_the_inputs_and_no_target(ideas):
    ids = random_ids(100, 100)
    batch = ideas("input_noise").applied_to(small_model()).hooks.edited_batch(ids, ids, torch.tensor(0.5), 50)
    assert (batch.inputs != ids).float().mean() == pytest.approx(0.1 * 48 / 49, abs=0.01)
    assert torch.equal(batch.targets, ids)


def test_the_weight_average_spans_a_tenth_of_the_steps_so_far(ideas):
    hooks = ideas("weight_average").applied_to(small_model()).hooks
    assert [hooks.share(step, step / 1000) for step in (1, 10, 1000)] == pytest.approx([1, 1, 0.01])


def test_starting_values_and_rates(ideas):
    chosen = ideas("bigram", "untied_head", "zero_init", "softcap")
    model = chosen.applied_to(fresh_model(ModelConfig(n_layers=1, d_model=64), 500, seed=0))
    weights, group_of = model.state_dict(), model.additions.parameter_groups
    zeros = {name for name, weight in weights.items() if not weight.any()}
    assert zeros == {
        "embedding.0.table.weight",
        *(f"blocks.0.block.{n}.weight" for n in ("attention.out", "feed_forward.down")),
    }
    assert weights["embedding.0.table.weight"].shape == (2500, 64)
    assert (weights["blocks.0.scale"], weights["head.0.weight"].std()) == pytest.approx((0.1, 0.001), rel=0.02)
    own_rates = {name: (how.lr, how.matrices) for name, how in group_of.items() if how.lr}
    assert own_rates == {"embedding.0.table.weight": (0.2, ()), "head.0.weight": (0.008, ())}


def test_the_experts_balance_loss_is_the_switch_transformers(ideas):
    model, losses, routed = perturbed(ideas("mixture_of_experts")), [], []
    for block in model.blocks:
        block.feed_forward.router.register_forward_hook(lambda *call: routed.append(call[2].softmax(-1)))
    model.predict(random_ids(2, 12), losses=losses)
    for loss, odds in zip(losses, routed, strict=True):
        picks = list(itertools.chain(*odds.argsort(descending=True)[:, :2].tolist()))
        assert loss.item() == pytest.approx(
            0.01 * 8 * sum(picks.count(e) / 48 * odds[:, e].mean().item() for e in range(8))
        )
