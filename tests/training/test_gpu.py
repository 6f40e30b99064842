"""`make test-gpu`. It has a limit in time, so what has to be compiled comes last."""

import pytest
import torch
from helpers import train

import lm

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def assert_follows_the_cpu(small, precision, compile):
    arguments = *small, "model.dropout=0", "model.ple=true", "model.qk_norm=true", "model.doc_mask=true"
    gpu = train(*arguments, "hardware=gpu", f"hardware.precision={precision}", f"hardware.compile={compile}")
    assert gpu.result().val_bpb == pytest.approx(train(*arguments).result().val_bpb, abs=0.03)
    assert torch.load(gpu.checkpoint("last"), weights_only=True)["model"]["norm.weight"].is_cpu


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_follows_the_cpu(small, precision):
    assert_follows_the_cpu(small, precision, compile=False)


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_dropout_and_accumulation_learn_on_a_gpu(small, arch):
    settings = "hardware=gpu", "hardware.precision=auto", "train.steps=60", "train.micro_batch_size=2"
    run = train(*small, *settings, f"model/arch={arch}")
    assert run.result().val_loss < 0.8 * run.metrics()[0]["train/loss"]


def test_a_gpu_generates_what_the_cpu_does(trained_run):
    options = {"temperature": 0, "max_new_tokens": 30}
    on_cpu, on_gpu = (
        lm.load(trained_run.path, device).generate(["a dog", ""], **options) for device in ("cpu", "cuda")
    )
    assert on_gpu == on_cpu


def test_model_auto_plans_for_a_gpu_and_beats_counting(tmp_path):
    result = train("model=auto", "hardware=gpu", "train.minutes=0.3", f"run.root={tmp_path}").result()
    assert result.val_bpb < result.counts_bpb


def test_a_sweep_runs_on_a_gpu(small):
    report = lm.sweep(*small, "hardware=gpu", "hardware.precision=auto", "model.ple=false,true", "seed=0,1")
    assert list(report.runs.status) == ["finished"] * 4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_compiled_step_follows_the_cpu(small, precision):
    assert_follows_the_cpu(small, precision, compile=True)
