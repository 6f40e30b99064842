import copy

import pytest
import torch
from helpers import config_of, random_ids, small_model

from lm.errors import UserError
from lm.ideas.probe import Probe, forward_flops
from lm.model.config import LARGEST, ModelConfig
from lm.model.context import Cache, Cursor
from lm.model.init import forward_flops_per_token, fresh_model, parameter_count, parameters_by_part, weightless_model
from lm.ops.loss import chunked_loss

GROUPED = {"n_heads": 8, "n_kv_heads": 2, "head_dim": 4}
VARIANTS = [
    *({}, {"ple": True, "qk_norm": True}, {"arch": "gpt2"}, {"arch": "gpt2", "ple": True, "doc_mask": True}),
    *(GROUPED | {"tied_head": False}, {"arch": "gemma", "ple": True}),
]


def preset(*arguments):
    config = config_of(*arguments)
    return weightless_model(config.model, config.tokenizer.vocab_size)


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("model=tiny", 950_912),
        ("model=micro", 5_868_800),
        ("model=micro model.qk_norm=true", 5_869_568),
        ("model=micro_ple", 7_736_640),
        ("model=micro_ple model.qk_norm=true", 7_737_408),
        ("model=mini", 18_880_896),
        ("model=mini_ple", 25_762_240),
        ("model=mini_ple model.qk_norm=true", 25_763_264),
        ("model=gpt_small", 35_823_616),
        ("model=gpt_medium", 111_204_864),
        ("model=gpt_large", 337_176_576),
    ],
)
def test_parameter_counts_are_exact(arguments, count):
    model = preset(*arguments.split())
    assert parameter_count(model) == sum(parameters_by_part(model).values()) == count
    assert all(weight.is_meta for weight in model.parameters())


def test_flops_follow_the_formula():
    matmul_weights = 6 * (4 * 256 * 256 + 3 * 256 * 704) + 4096 * 256
    assert forward_flops_per_token(preset("model=micro")) == 2 * matmul_weights + 4 * 6 * 512 * 256
    added = forward_flops_per_token(preset("model=micro_ple")) - forward_flops_per_token(preset("model=micro"))
    assert added == 2 * 3 * 6 * 256 * 64


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "toggle", [{"ple": True}, {"qk_norm": True}, {"ple": True, "ple_source": "table"}, {"tied_head": False}]
)
def test_a_toggle_leaves_the_other_initial_weights_alone(arch, toggle):
    state = torch.get_rng_state()
    plain, toggled, reseeded = (
        fresh_model(ModelConfig(arch, n_layers=2, d_model=32, **settings), 50, seed=seed).state_dict()
        for settings, seed in (({}, 0), (toggle, 0), ({}, 1))
    )
    assert len(toggled) > len(plain)
    assert all(torch.equal(weight, toggled[name]) for name, weight in plain.items())
    assert not any(torch.equal(weight, reseeded[name]) for name, weight in plain.items() if weight.dim() == 2)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_initial_scales(arch):
    for name, weight in fresh_model(ModelConfig(arch, n_layers=2, ple=True), 100, seed=0).state_dict().items():
        if weight.dim() == 1:
            assert weight.eq(0 if "bias" in name else 1).all()
        else:
            scaled = arch == "llama" and any(part in name for part in ("attention.out", "down", "ple.projection"))
            assert weight.std().item() == pytest.approx(0.01 if scaled else 0.02, rel=0.05), name


@pytest.mark.parametrize(("source", "dropped"), [("table", "projection"), ("projection", "table")])
def test_one_ple_source_is_both_with_the_other_at_zero(source, dropped):
    both, single, ids = small_model(ple=True), small_model(ple=True, ple_source=source), random_ids(2, 9)
    assert single.load_state_dict(both.state_dict(), strict=False).unexpected_keys == [f"ple.{dropped}.weight"]
    getattr(both.ple, dropped).weight.data.zero_()
    torch.testing.assert_close(single(ids), both(ids))


@pytest.mark.parametrize(("d_model", "n_heads"), [(30, 4), (12, 4)])
def test_heads_that_do_not_fit_are_refused_at_once(d_model, n_heads):
    with pytest.raises(UserError, match=r"model\.n_heads"):
        ModelConfig(d_model=d_model, n_heads=n_heads)


@pytest.mark.parametrize(
    "setting",
    [
        *({"n_kv_heads": 3}, {"n_kv_heads": 8}, {"n_kv_heads": 0}, {"head_dim": 7}, {"rope_base": 0.5}),
        *({"norm_eps": 0}, {"norm_eps": float("nan")}, *({name: 2 * most} for name, most in LARGEST.items())),
    ],
    ids=str,
)
def test_a_value_out_of_range_is_refused_by_its_key(setting):
    with pytest.raises(UserError, match=f"^model.{next(iter(setting))}="):
        ModelConfig(**setting)


@pytest.mark.parametrize(("training", "edited"), [(False, False), (True, False), (False, True)])
def test_grouped_heads_are_full_heads_that_share_keys_and_values(training, edited):
    grouped, full, ids = small_model(**GROUPED), small_model(**GROUPED | {"n_kv_heads": 8}), random_ids(2, 12)
    weights = grouped.state_dict()
    for name in [name for name in weights if "qkv" in name]:
        weights[name] = (
            weights[name].view(12, 4, 16).repeat_interleave(torch.tensor([1] * 8 + [4] * 4), dim=0).flatten(0, 1)
        )
    full.load_state_dict(weights)
    if edited:
        grouped.blocks[0].attention.edit("scores", lambda scores, context: scores)
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(grouped(ids), full(ids))


def test_the_cache_holds_only_the_shared_heads():
    cache, ids = Cache(12), random_ids(1, 5)
    small_model(**GROUPED).predict(ids, cursor=Cursor(cache, ids))
    assert [slot.shape for slot in cache.slots[1:]] == [(1, 2, 12, 4)] * 4


@pytest.mark.parametrize("settings", VARIANTS)
def test_the_formula_gives_the_flops_that_torch_counts(settings):
    model = small_model(**settings)
    assert forward_flops_per_token(model) == forward_flops(Probe(model, 12))


@pytest.mark.parametrize("settings", VARIANTS)
def test_several_tokens_on_top_of_a_cache_do_not_see_their_future(settings):
    model, ids = small_model(**settings), random_ids(2, 12)
    ids[0, 5] = model.eod_id
    with torch.no_grad():
        cache = Cache(12)
        pieces = [model.predict(part, cursor=Cursor(cache, part)).hidden for part in ids.tensor_split([3, 7, 8], 1)]
        torch.testing.assert_close(torch.cat(pieces, dim=1), model(ids))


@pytest.mark.parametrize("shape", [(2, 12), (2, 12, 12)])
def test_a_mask_that_allows_everything_is_still_causal(shape):
    model, ids = small_model(), random_ids(2, 12)
    torch.testing.assert_close(model.predict(ids, mask=torch.ones(shape)).hidden, model(ids))


def test_padding_is_not_seen():
    model, ids = small_model(), random_ids(1, 12)
    padded = model.predict(ids, mask=torch.arange(12)[None] >= 4).hidden
    assert padded.isfinite().all()
    torch.testing.assert_close(padded[:, 4:], model(ids[:, 4:]))


def test_doc_mask_keeps_attention_inside_a_document():
    model, ids = small_model(doc_mask=True), random_ids(1, 12)
    ids[0, 5] = model.eod_id
    torch.testing.assert_close(model(ids), torch.cat((model(ids[:, :5]), model(ids[:, 5:])), dim=1))
    assert not torch.allclose(small_model()(ids)[:, 5:], model(ids)[:, 5:], atol=1e-2)


def test_casting_to_bf16_does_not_round_the_rotation():
    model, ids = small_model(context=600).bfloat16().float(), random_ids(1, 600)
    rotations = []
    for variant in model, copy.deepcopy(model).bfloat16():
        variant.blocks[0].register_forward_pre_hook(lambda _, inputs: rotations.append(inputs[1].rotation))
        assert variant(ids).dtype == variant.head.weight.dtype
    assert rotations[1].dtype == torch.float32
    assert torch.equal(*rotations)


def test_more_than_the_context_is_refused():
    with pytest.raises(UserError, match="context of 12"):
        small_model()(random_ids(1, 13))


@pytest.mark.parametrize("settings", [{"dropout": 0.5}, {"attn_dropout": 0.5}])
def test_dropout_acts_only_in_training(settings):
    model, ids = small_model(**settings), random_ids(2, 12)
    assert torch.equal(model(ids), small_model()(ids))
    assert not torch.allclose(model.train()(ids), small_model()(ids))


def test_attention_dropout_follows_dropout_only_under_gpt2():
    assert [ModelConfig(arch, dropout=0.2).attention_dropout for arch in ("llama", "gpt2")] == [0, 0.2]


@pytest.mark.parametrize("settings", VARIANTS[1:3])
def test_memorises_four_random_sequences(settings):
    model = fresh_model(ModelConfig(n_layers=2, d_model=64, context=64, dropout=0, **settings), 128, seed=0)
    optimizer, ids = torch.optim.AdamW(model.parameters(), lr=1e-3), random_ids(4, 65, vocab_size=128)
    for _ in range(200):
        loss = chunked_loss(model(ids[:, :-1]), model.head.weight, ids[:, 1:], z_loss=1e-4, chunk_tokens=100)
        optimizer.zero_grad()
        loss.total.backward()
        optimizer.step()
    assert loss.cross_entropy < 0.1
