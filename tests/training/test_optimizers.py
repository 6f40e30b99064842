import pytest
import torch
import transformers
from helpers import small_model
from torch.utils._python_dispatch import TorchDispatchMode

from lm.plugins.decorators import BUILT_IN_OPTIMIZERS
from lm.schema import OptimConfig
from lm.training.hardware import Hardware
from lm.training.optimizers import NEWTON_SCHULZ, Muon, build_optimizer, orthogonalise, rate_factor

CPU = Hardware("cpu", "", "fp32", native_bf16=False)


@pytest.mark.parametrize("shape", [(16, 16), (16, 24), (16, 64), (64, 200)])
@pytest.mark.parametrize("smallest", [1, 1e-3, 1e-8])
def test_orthogonalising_applies_the_polynomial_to_the_singular_values(shape, smallest):
    u, _, vt = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)).double(), False)
    values = smallest ** torch.linspace(0, 1, shape[0]).double()
    matrix, values, (a, b, c) = (u * values) @ vt, values / values.norm(), NEWTON_SCHULZ
    for _ in range(5):
        values = a * values + b * values**3 + c * values**5
    error = orthogonalise(matrix.float()[None])[0] - (u * values) @ vt
    assert error.norm() < 0.01 * values.norm()


class InTF32(TorchDispatchMode):
    """The factors of a product keep 10 bits of their mantissas, as on a GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.bmm.default, torch.ops.aten.baddbmm.default):
            args = *args[:-2], *((x.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32) for x in args[-2:])
        return func(*args, **kwargs or {})


def test_orthogonalising_on_a_gpu_survives_tf32():
    class OnGPU(torch.Tensor):
        is_cuda = True

    u, _, vt = torch.linalg.svd(torch.randn(1, 64, 256, generator=torch.Generator().manual_seed(0)), False)
    matrix = (u * 1e-4 ** torch.linspace(0, 1, 64)) @ vt
    exact = orthogonalise(matrix.double())
    with InTF32():
        on_gpu, by_shortcut = orthogonalise(matrix.as_subclass(OnGPU)), orthogonalise(matrix)
    assert (on_gpu - exact).norm() < 0.01 * exact.norm() < (by_shortcut - exact).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_agrees_with_torch(dtype):
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(24, 8), (8, 24), (24, 8), (16, 16)]]
    ours, theirs = ([torch.nn.Parameter(weight.clone()) for weight in start] for _ in range(2))
    optimizers = Muon(ours, 0.02, 0.95, 0.1, dtype), torch.optim.Muon(theirs, lr=0.02, weight_decay=0.1)
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, before in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.05 * (other - before).norm()  # torch's rounds to bf16


@pytest.mark.parametrize("name", BUILT_IN_OPTIMIZERS)
@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_every_parameter_is_in_one_group_and_only_matrices_decay(name, arch):
    model = small_model(arch=arch, ple=True, qk_norm=True)
    optimizer = build_optimizer(model, OptimConfig(name), CPU)
    groups = optimizer.param_groups
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, model.parameters()))
    assert all((p.dim() == 2) == (group["weight_decay"] > 0) for group in groups for p in group["params"])
    assert type(optimizer.parts[0]).__name__.lower() == name


def test_q_and_k_move_as_far_as_v_whatever_their_gradients():
    model = small_model()
    optimizer, qkv = build_optimizer(model, OptimConfig(weight_decay=0), CPU), model.blocks[0].attention.qkv.weight
    before, generator = qkv.detach().clone(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.grad = torch.randn(weight.shape, generator=generator)
    qkv.grad[:32] *= 1e-3
    optimizer.step()
    q, k, v = (part.norm().item() for part in (qkv - before).chunk(3))
    assert [q, k] == pytest.approx([v, v], rel=0.2)


@pytest.mark.parametrize("heads", [{}, {"n_heads": 8, "n_kv_heads": 2, "head_dim": 4}, {"n_kv_heads": 1}], ids=str)
def test_q_k_and_v_move_as_three_separate_matrices_would(heads):
    model, config, generator = small_model(**heads), OptimConfig(), torch.Generator().manual_seed(0)
    optimizer, widths = build_optimizer(model, config, CPU), model.config.qkv_widths
    fused = [block.attention.qkv.weight for block in model.blocks]
    apart = [torch.nn.Parameter(part.clone()) for weight in fused for part in weight.detach().split(widths)]
    plain = Muon(apart, config.lr, config.momentum, config.weight_decay, torch.float32)
    for _ in range(2):
        for weight in model.parameters():
            weight.grad = torch.randn(weight.shape, generator=generator)
        for part, gradient in zip(apart, [part for weight in fused for part in weight.grad.split(widths)], strict=True):
            part.grad = gradient
        optimizer.step()
        plain.step()
    torch.testing.assert_close(torch.cat(fused), torch.cat(apart))


def test_embeddings_go_to_adamw_at_its_share_of_the_rate():
    model = small_model(ple=True, tied_head=False)
    muon, _, adamw, _ = build_optimizer(model, OptimConfig(lr=0.1, adamw_lr_ratio=0.5), CPU).param_groups
    assert set(adamw["params"]) == {model.embedding.weight, model.head.weight, model.ple.table.weight}
    assert (muon["lr"], adamw["lr"]) == (0.1, 0.05)


@pytest.mark.parametrize(
    ("schedule", "theirs", "extra"),
    [
        ("linear", transformers.get_linear_schedule_with_warmup, {"num_training_steps": 100}),
        ("constant", transformers.get_constant_schedule_with_warmup, {}),
        ("cosine", transformers.get_cosine_schedule_with_warmup, {"num_training_steps": 100}),
        ("wsd", transformers.get_wsd_schedule, {"num_decay_steps": 60, "num_stable_steps": 30, "decay_type": "linear"}),
    ],
)
def test_schedules_agree_with_transformers(schedule, theirs, extra):
    [factor] = theirs(torch.optim.SGD([torch.zeros(1)]), num_warmup_steps=10, **extra).lr_lambdas
    config = OptimConfig(schedule=schedule, warmup=10, decay_fraction=0.6, final_lr_ratio=0.1)
    expected = [factor(step + 1) for step in range(10)] + [0.1 + 0.9 * factor(step) for step in range(10, 100)]
    assert [rate_factor(step, 100, config) for step in range(100)] == pytest.approx(expected)
