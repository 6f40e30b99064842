"""Planted faults are refused by name, and sound models are not."""

import pytest
from helpers import job_of

from lm.config.expand import expand
from lm.errors import UserError
from lm.ideas.chosen import NO_IDEAS
from lm.ideas.examine import check, require_no_leak
from lm.launch.planning.plan import Plan
from lm.model import layers
from lm.model.config import ModelConfig
from lm.model.init import forward_flops_per_token, fresh_model, weightless_model

SHAPE = {"n_layers": 2, "d_model": 16, "n_heads": 2, "context": 24, "d_ple": 4}


def examined(ideas, **settings):
    return check(ModelConfig(**SHAPE | settings), 50, 0, ideas)


def wrapped(expression, starts=""):
    return f"wrap(model, lambda part, y, context: {expression}, {starts})"


WINDOW = "model.blocks[0].attention.edit('scores', lambda s, c: s.masked_fill(c.distances() >= {}, -torch.inf))"
LEAKS = {
    "the next token": wrapped("y + y.roll(-1, 1)"),
    "a mean over time": wrapped("y + y.mean(1, keepdim=True)"),
    "a faint mean": wrapped("y + 1e-3 * y.mean(1, keepdim=True)"),
    "a gate at zero": wrapped("y + part.gate * y.mean(1, keepdim=True)", "gate=0.0"),
    "a gate far from open": wrapped("y + part.gate.sigmoid() * y.flip(1)", "gate=-30.0"),
    "a gate that opens below zero": wrapped("y + part.gate.clamp(max=0) * y.flip(1)", "gate=0.0"),
    "a matrix at zero": wrapped("y + y.flip(1) @ part.gate", "gate=torch.zeros(16, 16)"),
    "only in training": wrapped("y + y.flip(1) if part.training else 2 * y"),
    "only in validation": wrapped("2 * y if part.training else y + y.flip(1)"),
    "through the ids": wrapped("y * (1 + (context.ids == context.ids.roll(-1, 1))[..., None])"),
    "with no gradient": wrapped("y + y.detach().roll(-1, 1)"),
    "through the batch": wrapped("y + y.mean(0)"),
    "batch norm": wrapped("F.batch_norm(y.mT, None, None, training=True).mT"),
    "a centred convolution": wrapped("y + F.conv1d(y.mT, part.w, padding=1).mT", "w=torch.zeros(16, 16, 3)"),
    "in the scores": "model.blocks[0].attention.edit('scores', lambda s: s * s.amax(-1, keepdim=True).exp())",
    "in the head": "model.head.register_forward_pre_hook(lambda _, x: x[0] + x[0].mean(-2, keepdim=True))",
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_refused(ideas, name):
    with pytest.raises(UserError, match=r"The idea peek lets .* see later tokens"):
        examined(ideas("short_conv", peek=LEAKS[name]))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("pass", "changes nothing"),
        (wrapped("1.0 * y + 0"), "changes nothing"),
        ("unused = nn.Linear(3, 3)", "changes nothing"),
        ("model.blocks[0].atention_scale = 2", "changes nothing"),
        (wrapped("2 * y", "spare=1.0"), "never get a gradient: blocks.0.attention.spare and 1 more"),
        (wrapped("part.gain.detach() * y", "gain=2.0"), "never get a gradient: blocks.0.attention.gain"),
        (wrapped("y + part.a * part.b * y", "a=0.0, b=0.0"), "never get a gradient: blocks.0.attention.a"),
        (wrapped("y + part.gate.relu() * y", "gate=0.0"), "never get a gradient"),
        (wrapped("y.detach()"), "never get a gradient: blocks.0.attention_norm.weight"),
        ("model.extra = nn.Linear(3, 3)", "never get a gradient: extra.weight"),
        (
            "gain = nn.Parameter(torch.ones(3))\n" + wrapped("gain[0] * y"),
            r"shape \(3,\) that is not part of the model",
        ),
        (wrapped("y * random.random()"), "run twice"),
        (wrapped("y.cumsum(0)"), "batch_first=True"),
        ("gain = torch.ones(3, requires_grad=True)\n" + wrapped("gain[0] * y"), "not part of the model"),
        (WINDOW.format(24), "changes nothing"),
        (wrapped("y / 0"), "not finite"),
        (wrapped("(y, y)"), r"tuple.*\n.*returns one tensor of the same shape"),
        (wrapped("y[..., :3]"), r"\(16\) must match .* \(3\).*\n.*returns one tensor of the same shape"),
        (wrapped("context.add_loss(y.detach().mean()) or y"), "a loss that no parameter can change"),
        (wrapped("context.add_loss(y) or y"), "one number"),
        ("model.config.dropout = 0.5", "changes model.config"),
        ("return nn.Sequential(model)", "returns a module"),
        ("model.head = nn.Linear(16, 7)", "one output for each token"),
        ("model.optimize(nn.Linear(2, 2), lr=1)", "no parameter of the model"),
        ("model.embedding = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 16))", "a head of its own"),
    ],
)
def test_a_fault_is_refused_with_its_cause(ideas, body, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        examined(ideas(mine=body))
    assert "idea mine" in str(refusal.value)


def test_one_idea_that_does_nothing_is_found_among_others(ideas):
    with pytest.raises(UserError, match="The idea idle changes nothing"):
        examined(ideas("bigram", "zero_init", idle=wrapped("y")))


@pytest.mark.parametrize(
    "body",
    [
        wrapped("part.gate * y", "gate=0.0"),
        wrapped("y + part.gate * context.earlier(y)", "gate=0.0"),
        wrapped("y + y @ part.a @ part.b", "a=torch.randn(16, 2), b=torch.zeros(2, 16)"),
        wrapped("y.clamp(-30, 30)"),
        wrapped("F.dropout(y, 0.5, part.training)"),
        wrapped("2 * y - y.detach()"),
        wrapped("y.detach() * 0 if part.training and torch.rand(()) < 0.1 else y"),
        wrapped("y.detach() * 0 if part.training and torch.rand(()) < 0.7 else y"),
        WINDOW.format(3),
        wrapped("context.add_loss(y.square().mean()) or y"),
        wrapped("context.add_loss((y - y.roll(-1, 1)).square().mean()) or y"),
        "model.optimize(model.embedding, lr=0.5)",
        "model.norm.requires_grad_(False)",
        "nn.init.orthogonal_(model.blocks[0].attention.qkv.weight)",
        "model.blocks[1] = model.blocks[0]",
        "model.blocks.append(__import__('copy').deepcopy(model.blocks[0]))",
        "model.blocks[0].attention = nn.Sequential(model.blocks[0].attention, nn.Tanh())",
        "model.blocks[0].feed_forward = nn.Linear(16, 16)",
        "model.embedding = nn.Embedding(50, 16)",
        "model.blocks[0].attention.edit('scores', lambda s, context: s - context.distances().abs())",
        "model.blocks[0].attention.edit('q', torch.tanh)",
    ],
)
def test_a_sound_idea_passes_and_may_use_the_cache(ideas, body):
    found = examined(ideas(mine=body), ple=True, doc_mask=True)
    assert (found.cacheable, found.warnings) == (True, [])


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "settings", [{}, {"ple": True, "qk_norm": True, "doc_mask": True}, {"ple": True, "ple_source": "table"}]
)
def test_no_built_in_model_is_refused_and_counting_agrees_with_the_formula(arch, settings):
    found = examined(NO_IDEAS, arch=arch, **settings)
    assert (found.cacheable, found.draws, found.warnings) == (True, False, [])
    assert found.forward_flops == forward_flops_per_token(weightless_model(ModelConfig(arch, **SHAPE | settings), 50))


def test_flops_are_counted_also_where_the_probe_is_shorter_than_the_context(ideas, monkeypatch):
    monkeypatch.setattr("lm.ideas.probe.ROW_FLOPS", 1)
    config = ModelConfig(**SHAPE | {"context": 500})
    conv = wrapped("y + F.conv1d(F.pad(y.mT, (2, 0)), part.w).mT", "w=torch.zeros(16, 16, 3)")
    added = check(config, 50, 0, ideas(mine=conv)).forward_flops - forward_flops_per_token(weightless_model(config, 50))
    assert added == 2 * (2 * 16 * 16 * 3)


@pytest.mark.parametrize(
    "expression",
    [
        "y + y.cumsum(1)",
        "y + F.pad(y, (0, 0, 1, -1))",
        "y * (1 + torch.arange(y.size(1))[:, None])",
        "torch.fft.irfft(torch.fft.rfft(y, 64, 1) * torch.fft.rfft(torch.ones(9), 64)[:, None], dim=1)[:, : y.size(1)]",
    ],
)
def test_looking_back_by_hand_is_allowed_without_the_cache(ideas, expression):
    found = examined(ideas("bigram", mine=wrapped(expression)))
    assert not found.cacheable
    assert found.warnings[0].startswith("The idea mine gives other outputs with the cache")


def test_what_acts_only_beyond_a_short_probe_is_seen(ideas, monkeypatch):
    monkeypatch.setattr("lm.ideas.probe.ROW_FLOPS", 1)
    far = wrapped("y + part.gate * context.earlier(y, 60)", "gate=0.0")
    assert examined(ideas(far=far, window=WINDOW.format(60)), context=100).cacheable
    with pytest.raises(UserError, match="later tokens"):
        examined(ideas(far=wrapped("2 * y + F.pad(y, (0, 0, 0, 60))[:, 60:]")), context=100)


def test_ideas_that_clash_and_settings_that_an_idea_bypasses_are_named(ideas):
    own = "for block in model.blocks:\n    block.attention = nn.Linear(16, 16)"
    with pytest.raises(UserError, match="since own replaces what it has made"):
        examined(ideas("gated_attention", own=own))
    with pytest.raises(UserError, match="If own has replaced that part"):
        examined(ideas("value_residual", own=own))
    assert "must apply model.qk_norm itself" in examined(ideas(own=own), qk_norm=True).warnings[0]
    assert "must apply model.n_kv_heads itself" in examined(ideas(own=own), n_kv_heads=1).warnings[0]
    assert "the norms that gemma has" in examined(ideas(own=own), arch="gemma").warnings[0]


def test_looking_into_another_document_is_pointed_out(ideas):
    assert "earlier documents" in examined(ideas(mine=wrapped("y.cumsum(1)")), doc_mask=True).warnings[-1]


@pytest.mark.parametrize("body", ["1 / 0", wrapped("1 / 0")])
def test_an_exception_shows_the_users_file_and_line(ideas, tmp_path, body):
    with pytest.raises(UserError, match=r"The idea mine failed. ZeroDivisionError") as refusal:
        examined(ideas(mine=body))
    lines = (tmp_path / "plugin0.py").read_text().splitlines()
    assert f'plugin0.py", line {lines.index(f"    {body}") + 1}' in str(refusal.value)
    assert str(refusal.value).endswith(body)
    assert "/lm/" not in str(refusal.value)


def test_a_leak_that_opens_after_many_steps_is_found_after_training(ideas):
    count = "for block in model.blocks:\n    block.attention.register_buffer('steps', torch.zeros(()))"
    late = ideas(mine=wrapped("y + y.flip(1) * (part.steps.add_(part.training) > 100)") + "\n" + count)
    assert examined(late).keeps_state
    model = late.applied_to(fresh_model(ModelConfig(**SHAPE), 50, seed=0))
    require_no_leak(model, late)
    model.blocks[0].attention.steps += 200
    with pytest.raises(UserError, match=r"no score. The idea mine lets a position see later"):
        require_no_leak(model, late)


def test_an_idea_that_patches_lm_itself_is_refused(ideas, monkeypatch):
    monkeypatch.setattr(layers.FeedForward, "forward", layers.FeedForward.forward)
    with pytest.raises(UserError, match=r"FeedForward has been replaced by code in .*plugin0.py"):
        examined(
            ideas(mine="from lm.model.layers import FeedForward\nFeedForward.forward = lambda self, x, context: x")
        )


@pytest.mark.parametrize(
    "body",
    [
        wrapped("y * (1 + torch.arange(y.size(-1)))"),
        "scale = torch.linspace(1, 2, 16)\n" + wrapped("y * scale"),
        wrapped("y * (2 + y.new_tensor(abs(y.detach().numpy())))"),
    ],
    ids=["made without a device", "kept outside a buffer", "numpy"],
)
def test_an_idea_that_would_fail_on_a_gpu_is_found_on_a_cpu(ideas, body):
    assert examined(ideas(mine=body)).warnings[-1].startswith("The idea mine would fail on a GPU")


def test_such_an_idea_is_refused_for_a_gpu_and_not_for_a_cpu(small, plugin):
    file = plugin(mine=wrapped("y * (1 + torch.arange(y.size(-1)))"))
    words = *small, f"plugins={file}", "ideas.mine=true"
    assert job_of(*words).model_facts.gpu_fault
    with pytest.raises(UserError, match=r"(?s)would fail on a GPU.*torch\.arange"):
        Plan(expand([*words, "hardware=gpu", "run.dry=true"]), "")
