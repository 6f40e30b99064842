"""Every preset and built-in idea on the stand-in for a GPU: two steps, a validation, and generation."""

import functools
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torchgen
import yaml
from helpers import job_of

from lm.ideas.examine import ModelFacts
from lm.ideas.probe import DEVICE, INDEXING, StandIn, aten, on_stand_in, tensors_in
from lm.inference.generation import Sampling, generate_ids
from lm.plugins.catalog import built_in_ideas
from lm.training.hardware import Ranks
from lm.training.job import planned_corpus, training_batches
from lm.training.measuring import rehearse_step
from lm.training.module import TrainingModule, micro_batches
from lm.training.recorder import Validation, fit_mixer
from lm.training.starting_model import read_training_text, starting_model

PRESETS = sorted(path.stem for path in (Path(__file__).parents[2] / "conf/model").glob("*.yaml"))
CHANGES = [
    *(f"ideas.{name}=true" for name in built_in_ideas()),
    "model/arch=gemma model.ple=true model.doc_mask=true model.n_kv_heads=1 loss.z_loss=0.01",
    "model.members=2 model.memory=40 loss.sampled_tokens=64 ideas.recent=true",
    "optim=adamw train.recompute=true model.qk_norm=true model.tied_head=false",
]


@functools.cache
def native_functions():
    """torch's own table of operations, by name and overload."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    return {row["func"].partition("(")[0]: row for row in yaml.load(table.read_bytes(), yaml.CSafeLoader)}


def has_kernel(name, backend):
    """Its own, or one that is made of other operations and so serves every device."""
    row = native_functions()[name]
    keys = {key.strip() for keys in row.get("dispatch", ()) for key in keys.split(",")}
    if backend in keys or any(key.startswith("Composite") and "Nested" not in key for key in keys):
        return True
    if "structured_delegate" in row:
        return has_kernel(row["structured_delegate"], backend)
    return not keys or (backend == "CUDA" and "ufunc_inner_loop" in row)


class Watched(StandIn):
    """Notes each operation, each that would make the host wait for a GPU, and each in float64, which MPS lacks."""

    def __init__(self):
        super().__init__()
        self.waits, self.doubles, self.called = [], [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if any(torch.is_tensor(leaf) and leaf.is_meta for leaf in (*args, result)):  # views never reach `compute`
            self.called.add(func)
        return result

    def missing_kernels(self):
        names = {func.name().removeprefix("aten::") for func in self.called if func.namespace == "aten"}
        return sorted((name, kind) for name in names for kind in ("CUDA", "MPS") if not has_kernel(name, kind))

    def compute(self, func, args, kwargs):
        self.called.add(func)
        result = super().compute(func, args, kwargs)
        given, made = list(tensors_in((*args, *kwargs.values()))), list(tensors_in(result))
        if func.overloadpacket in INDEXING:
            waits = any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
        elif func.overloadpacket in (aten._to_copy, aten.copy_):
            waits = len({tensor.device for tensor in given + made}) > 1 and not kwargs.get("non_blocking")
        else:
            needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
            waits = needs_values and not kwargs.get("output_size")
        self.waits += [str(func)] if waits else []
        self.doubles += [str(func) for tensor in made if tensor.is_meta and tensor.dtype == torch.float64]
        return result


@pytest.fixture(autouse=True)
def what_the_meta_device_lacks(monkeypatch):
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda device, *more, **named: autocast("cpu", *more, **named))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device=None: False)
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)


@pytest.fixture
def job(small, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lm.launch.planning.planner.examine", lambda *_: ModelFacts(1, 1, 340, draws=True)
    )  # it is slow
    (tmp_path / "val.txt").write_text("the cat sees rain 1.\na dog likes bread 2.", encoding="utf-8")
    return lambda words: job_of(*small, "data.val_path=val.txt", *words.split())


def set_up(job):
    corpus = planned_corpus(job)
    model = starting_model(job, corpus.tokenizer)
    read_training_text(model.readers(), job.config, corpus)
    module = TrainingModule(model, job)
    module.set_sparse(False)
    batches = micro_batches(training_batches(job.config, corpus), job, 0, 0)
    return module, list(islice(batches, 2)), Validation(job, corpus)


def scores_and_tokens(model, validation):
    if model.hooks.mixer.voters:
        fit_mixer(model, validation.corpus.val, np.ones(len(validation.corpus.val), bool), batch_size=2)
    sampling = Sampling(max_new_tokens=3, seed=0, top_p=0.9, min_p=0.01, repetition_penalty=1.1, banned_ids=[1])
    return validation.of(model, Ranks()).scores, generate_ids(model, [[5, 6, 7], [8]], sampling)


def on_the_stand_in(job):
    module, batches, validation = set_up(job)
    watched = Watched()
    with on_stand_in(module.model, watched):
        batches = [module.transfer_batch_to_device(batch, DEVICE, 0) for batch in batches]
        watched.waits.clear()
        for batch in batches:
            rehearse_step(module, [batch])
        assert watched.waits == [], "a step waits for the device"
        outcome = scores_and_tokens(module.model, validation)
        assert watched.waits, "reading a score must count as a wait"
    assert watched.doubles == []
    assert watched.missing_kernels() == []
    return outcome


@pytest.mark.parametrize(
    "words", [*(f"model={name}" for name in PRESETS), *(f"model=tiny {words}" for words in CHANGES)]
)
def test_it_runs_on_one_device_with_kernels_of_every_gpu_without_waits_or_float64_and_as_on_the_cpu(job, words):
    job = job(f"{words} model.dropout=0")
    scores, tokens = on_the_stand_in(job)
    module, batches, validation = set_up(job)
    for batch in batches:
        rehearse_step(module, [batch])
    expected_scores, expected_tokens = scores_and_tokens(module.model, validation)
    assert scores == pytest.approx(expected_scores, rel=1e-3)
    assert tokens == expected_tokens


def test_dropout_follows_the_seed_and_is_the_same_when_it_is_computed_again(job):
    noisy = job("model/arch=gpt2 model.dropout=0.3")
    again = replace(noisy, config=replace(noisy.config, train=replace(noisy.config.train, recompute=True)))
    assert on_the_stand_in(noisy) == on_the_stand_in(again)
    assert on_the_stand_in(noisy) != on_the_stand_in(job("model/arch=gpt2 model.dropout=0"))


@pytest.mark.parametrize(
    "call", [torch.nonzero, torch.Tensor.tolist, lambda x: x[x > 0], lambda x: float(x[0]), lambda x: x.new_tensor([1])]
)
def test_a_wait_is_seen(call):
    with on_stand_in(torch.nn.Module(), watched := Watched()):
        call(torch.ones(3, device=DEVICE))
    assert watched.waits


def test_a_missing_kernel_is_seen():
    with on_stand_in(torch.nn.Module(), watched := Watched()):
        torch.ones(3, device=DEVICE).cumsum(0).take(torch.zeros(1, dtype=torch.long, device=DEVICE))
    assert watched.missing_kernels() == [("take", "MPS")]
