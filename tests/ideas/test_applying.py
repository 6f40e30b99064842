import itertools

import pytest
import torch
from helpers import config_of, random_ids, small_model
from hypothesis import given
from hypothesis import strategies as st

from lm.model.config import ModelConfig
from lm.model.context import Cache, Context, Cursor
from lm.model.init import fresh_model
from lm.ops.attention import causal_mask
from lm.training.hardware import Hardware
from lm.training.optimizers import build_optimizer

GATE = "wrap(model, lambda part, y, context: part.gate * y, gate=0.0)"
NOISY = "wrap(model, lambda part, y, context: y @ part.w, w=torch.randn(16, 16) + random.random())"


def built(ideas, seed=0):
    return ideas.applied_to(fresh_model(ModelConfig(n_layers=2, d_model=16, n_heads=2), 50, seed=seed))


def groups_of(model, *words):
    optimizer = build_optimizer(model, config_of(*words).optim, Hardware("cpu", "", "fp32", False))
    return {
        weight: (type(part).__name__, group["lr"], group["weight_decay"], group.get("stacked"))
        for part in optimizer.parts
        for group in part.param_groups
        for weight in group["params"]
    }


def test_an_idea_keeps_its_own_values_and_leaves_all_others(ideas):
    state, plain, gated = torch.get_rng_state(), built(ideas()), built(ideas(gate=GATE, noisy=NOISY))
    weights = {name.replace("inner.", ""): weight for name, weight in gated.state_dict().items()}
    assert all(torch.equal(weights.pop(name), weight) for name, weight in plain.state_dict().items())
    assert [weights[f"blocks.{layer}.attention.gate"].item() for layer in (0, 1)] == [0, 0]
    assert gated.additions.ideas["gate"] == [f"blocks.{layer}.attention.inner.gate" for layer in (0, 1)]
    assert torch.equal(state, torch.get_rng_state())


def test_an_ideas_stream_depends_on_the_seed_and_its_name_alone(ideas):
    def drawn(name="noisy", seed=0, **others):
        return built(ideas(seed=seed, **{name: NOISY}, **others)).blocks[0].attention.w

    assert torch.equal(drawn(), drawn(another=NOISY))
    assert not torch.equal(drawn(), drawn(seed=1))
    assert not torch.equal(drawn(), drawn("renamed"))


def test_the_order_is_that_of_the_names(ideas):
    assert list(built(ideas(b=GATE, a=NOISY)).state_dict()) == list(built(ideas(a=NOISY, b=GATE)).state_dict())


def test_a_later_idea_finds_the_parts_under_an_earlier_ones_wrappers(ideas):
    edit = (
        "for block in model.blocks:\n    block.attention.out.weight.data.fill_(7)\n    block.feed_forward = nn.Tanh()"
    )
    model = built(ideas("embedding_shortcut", gate=GATE, later=edit))
    assert model.blocks[0].block.attention.inner.out.weight.eq(7).all()
    assert isinstance(model.blocks[0].block.feed_forward, torch.nn.Tanh)
    assert not hasattr(model.blocks[0], "attention")


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_every_parameter_reaches_an_optimizer_and_wrapping_changes_nothing(ideas, optimizer):
    shapes = (
        "wrap(model, lambda part, y, context: y, a=0.0, b=torch.ones(3), c=torch.ones(2, 2), d=torch.ones(2, 2, 2))"
    )
    inner = "model.blocks[0].attention.qkv = nn.Sequential(model.blocks[0].attention.qkv)"
    plain, model = built(ideas()), built(ideas(shapes=shapes, wrapped=inner))
    before, after = groups_of(plain, f"optim={optimizer}"), groups_of(model, f"optim={optimizer}")
    treated = {name.replace("inner.", "").replace("qkv.0", "qkv"): after[p] for name, p in model.named_parameters()}
    assert all(treated.pop(name) == before[weight] for name, weight in plain.named_parameters())
    assert [(treated[f"blocks.0.attention.{name}"][::2]) for name in "abcd"] == [("AdamW", d) for d in (0, 0, 0.1, 0.1)]


def test_a_parameters_own_rate_and_decay(ideas):
    own = "model.optimize(model.norm, lr=0.5, weight_decay=0.2)\nmodel.optimize(model.blocks[0].attention, lr=0.1)\n"
    model = built(ideas(own=own + "model.optimize(model.blocks[1].attention.out.weight, adamw=True)"))
    groups = groups_of(model)
    assert groups[model.norm.weight] == ("AdamW", 0.5, 0.2, None)
    assert groups[model.blocks[0].attention.qkv.weight] == ("Muon", 0.1, 0.1, (16, 16, 16))
    assert groups[model.blocks[1].attention.out.weight] == ("AdamW", 0.018, 0.1, None)


def test_the_head_follows_a_new_embedding(ideas):
    model = built(ideas(new="model.embedding = nn.Sequential(nn.Embedding(50, 16), nn.Tanh())"))
    assert model.head.weight is model.embedding[0].weight


def test_editing_the_scores_with_nothing_is_plain_attention(ideas):
    same = ideas(same="for block in model.blocks:\n    block.attention.edit('scores', lambda scores: scores)")
    ids = random_ids(2, 12)
    torch.testing.assert_close(same.applied_to(small_model())(ids), small_model()(ids))


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=9), st.integers(0, 10), st.sets(st.integers(1, 8)), st.booleans()
)
def test_earlier_is_the_value_that_many_tokens_back_in_the_same_document(row, steps, cuts, masked):
    ids, cache, pieces = torch.tensor([row]), Cache(9), []
    values, documents = torch.arange(1.0, len(row) + 1)[None], (ids == 0).cumsum(1) * masked
    edges = sorted({0, len(row), *(cut for cut in cuts if cut < len(row))})
    for start, end in itertools.pairwise(edges):
        same = documents[:, start:end, None] == documents[:, None, :end] if masked else None
        context = Context(ids[:, start:end], ids, end, mask=causal_mask(end - start, end, same, ids.device, end))
        context.cursor = Cursor(cache, context.ids)
        pieces += context.earlier(values[:, start:end], steps)[0].tolist()
    seen = [t >= steps and documents[0, t - steps] == documents[0, t] for t in range(len(row))]
    assert pieces == [t - steps + 1 if seen[t] else 0 for t in range(len(row))]
