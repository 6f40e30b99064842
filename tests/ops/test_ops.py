"""Each fast path against its plain formula, in value and gradient."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.loss_memory import peak_tensor_bytes
from lm.ops import IGNORE
from lm.ops.attention import attend, causal_mask, rotate, rotation_at
from lm.ops.dropout import draw_noise, dropout
from lm.ops.linear import linear, quick_linear_maps
from lm.ops.loss import chunked_loss

CPU = torch.device("cpu")


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


def assert_same_function(ours, plain, inputs, tolerance=1e-4):
    upstream = torch.randn(plain.shape, generator=torch.Generator().manual_seed(1))
    both = [(result.float(), *torch.autograd.grad(result, inputs, upstream)) for result in (ours, plain)]
    torch.testing.assert_close(*both, atol=tolerance, rtol=tolerance)


def plain_loss(hidden, head, targets, z_loss):
    logits = hidden @ head.T
    z_term = z_loss * logits.logsumexp(-1)[targets != IGNORE].square().mean()
    return F.cross_entropy(logits, targets, ignore_index=IGNORE) + z_term


@settings(max_examples=40)
@given(st.lists(st.integers(IGNORE, 10), max_size=30), st.integers(1, 40), st.sampled_from([0, 1e-4, 0.1]))
def test_chunked_loss_is_the_plain_loss(targets, chunk_tokens, z_loss):
    targets = torch.tensor([3, *targets])
    hidden, head = leaves((len(targets), 6), (11, 6))
    loss = chunked_loss(hidden, head, targets, z_loss=z_loss, chunk_tokens=chunk_tokens)
    assert_same_function(loss.total, plain_loss(hidden, head, targets, z_loss), (hidden, head))
    torch.testing.assert_close(loss.cross_entropy, plain_loss(hidden, head, targets, 0))
    torch.testing.assert_close(loss.cross_entropy + loss.z_term, loss.total)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_chunked_loss_in_half_precision(dtype):
    hidden, head = leaves((37, 6), (11, 6))
    targets = torch.arange(37) % 12 - 1
    with torch.autocast("cpu", dtype):
        loss = chunked_loss(hidden, head, targets, z_loss=0.01, chunk_tokens=8)
    assert_same_function(loss.total, plain_loss(hidden, head, targets, 0.01), (hidden, head), tolerance=5e-3)


def test_under_fp16_the_gradient_of_unlikely_tokens_does_not_underflow():
    hidden, head = torch.ones(4, 1), torch.tensor([[0.0], [-20.0]], requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss = chunked_loss(hidden, head, torch.zeros(4, dtype=torch.long), z_loss=0, chunk_tokens=2)
    (65536 * loss.total).backward()
    assert head.grad[1].item() == pytest.approx(65536 * torch.e**-20, rel=1e-3)


def test_loss_is_zero_with_every_target_ignored():
    hidden, head = leaves((5, 6), (11, 6))
    loss = chunked_loss(hidden, head, torch.full((5,), IGNORE), z_loss=0.1, chunk_tokens=2)
    loss.total.backward()
    assert loss.total == 0
    assert not hidden.grad.any()
    assert not head.grad.any()


@pytest.mark.parametrize("tokens", [512, 5120])
def test_forward_and_backward_hold_one_chunk_of_logits(tokens):
    hidden, head = leaves((tokens, 2), (4096, 2))
    targets, one_chunk = torch.zeros(tokens, dtype=torch.long), 128 * 4096 * 4
    peak = peak_tensor_bytes(
        lambda: chunked_loss(hidden, head, targets, z_loss=1e-4, chunk_tokens=128).total.backward()
    )
    assert one_chunk <= peak < 1.1 * one_chunk


@pytest.mark.parametrize("length", [1, 7, 128, 129, 301])
@pytest.mark.parametrize("documents", [False, True])
def test_attention_is_the_plain_formula(length, documents):
    q, k, v = leaves(*[(2, 3, length, 4)] * 3)
    document = (torch.arange(length) + torch.tensor([[0], [20]])) // 50
    narrow = document[:, :, None] == document[:, None] if documents else None
    visible = torch.ones(length, length).tril().bool() & (narrow[:, None] if documents else True)
    plain = (q @ k.mT / 2).masked_fill(~visible, -torch.inf).softmax(-1) @ v
    mask = causal_mask(length, length, narrow, CPU, window=length)
    assert_same_function(attend(q, k, v, mask, 0.0), plain, (q, k, v))
    torch.testing.assert_close(attend(q.detach(), k.detach(), v.detach(), mask, 0.0), plain)


def test_attention_dropout_drops_weights_and_keeps_their_mean():
    [q] = leaves((8, 4, 150, 4))
    torch.manual_seed(0)
    weights = attend(q * 0, q, torch.eye(150).expand(8, 4, -1, -1), None, 0.25)
    assert (weights[..., -1, :] == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert weights.sum(-1).mean().item() == pytest.approx(1, abs=0.02)
    assert not weights.triu(1).any()


def test_rotation_turns_adjacent_pairs():
    [x] = leaves((1, 5, 2, 6))
    angles = torch.arange(5.0)[:, None, None] * 10_000 ** (-torch.arange(0, 6, 2) / 6)
    even, odd = x[..., 0::2], x[..., 1::2]
    plain = torch.stack((even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()), -1)
    assert_same_function(rotate(x, rotation_at(torch.arange(5)[None], 6)), plain.flatten(-2), (x,))


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_dropout_has_its_rate_in_every_part_of_a_word(rate):
    torch.manual_seed(0)
    x = torch.ones(400_003, requires_grad=True)
    result = dropout(x, draw_noise(x.shape, CPU), rate)
    for lane in range(4):
        assert (result[lane::4] == 0).float().mean().item() == pytest.approx(rate, abs=0.005)
    assert result.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], result)


@pytest.mark.parametrize("path", ["plain", "sliced", "compiled"])
@pytest.mark.parametrize("rows", [(), (1,), (1, 1), (2, 1)])
@pytest.mark.parametrize("outputs", [16, 13])
def test_linear_is_the_plain_formula(monkeypatch, path, rows, outputs):
    monkeypatch.setattr("lm.ops.linear.SLICE_MATRICES", path == "sliced")
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: path == "compiled")
    spaced, weight, bias = leaves((*rows, 10), (outputs, 5), (outputs,))
    x = spaced[..., ::2]
    with torch.no_grad():
        torch.testing.assert_close(linear(x, weight), x @ weight.T)
        torch.testing.assert_close(linear(x, weight, bias), x @ weight.T + bias)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("rows", "taken"), [((64,), True), ((2, 96), True), ((63,), False), ((0,), False)])
def test_linear_maps_through_onednn_are_the_plain_formula(monkeypatch, rows, taken):
    monkeypatch.setattr("lm.ops.linear.ONEDNN_IS_FASTER", True)
    x, weight, bias = leaves((*rows, 5), (13, 5), (13,))
    with quick_linear_maps(CPU):
        assert_same_function(F.linear(x, weight), x @ weight.T, (x, weight))
        with torch.no_grad(), FlopCounterMode(display=False) as usual_products:
            results = F.linear(x, weight), F.linear(x, weight, bias)
        with torch.no_grad():
            torch.testing.assert_close(F.linear(x.double(), weight.double()), x.double() @ weight.double().T)
            torch.testing.assert_close(F.linear(x, weight[0]), x @ weight[0])
    torch.testing.assert_close(results, (x @ weight.T, x @ weight.T + bias))
    assert usual_products.get_total_flops() == (0 if taken else 4 * x.numel() * 13)


@pytest.mark.parametrize("sampled", [None, 64])
@pytest.mark.parametrize("trained_rows", [0, 3])
def test_frozen_weights_pass_on_the_gradients_that_trained_ones_do(sampled, trained_rows):
    def gradients(frozen):
        torch.manual_seed(0)
        x = torch.randn(128, 8, requires_grad=True)
        weight, head = (torch.randn(rows, 8, requires_grad=not frozen) for rows in (8, 100))
        trained = head
        if frozen and trained_rows:
            trained = head.last_rows = head[-trained_rows:].clone().requires_grad_()
        targets = torch.randint(90, 100, (128,))
        loss = chunked_loss(linear(x, weight), head, targets, z_loss=1e-4, chunk_tokens=64, sampled_tokens=sampled)
        loss.total.backward()
        assert (head.grad is None) == frozen
        return x.grad, trained.grad[-trained_rows:] if trained_rows else None

    torch.testing.assert_close(gradients(frozen=True), gradients(frozen=False))
