import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import config_of, job_of, losses_of, runs_in, same_weights, small_model, train, weights_of
from wandb_files import read_offline_runs

import lm
from lm.data.batches import TrainingBatches
from lm.inference.scoring import exactly
from lm.model.context import Context
from lm.model.init import fresh_model
from lm.ops.devices import can_compile
from lm.storage import metrics
from lm.train import main
from lm.training.hardware import should_compile
from lm.training.job import load_corpus
from lm.training.module import TrainingModule
from lm.training.recorder import max_attention_logit


def test_a_run_learns_and_leaves_its_folder(trained_run):
    files = {str(path.relative_to(trained_run.path)) for path in trained_run.path.rglob("*")}
    assert files >= {"config.yaml", "manifest.json", "metrics.jsonl", "checkpoints/last.ckpt", "checkpoints/best.ckpt"}
    assert files >= {"model/model.safetensors", "model/config.json", "model/tokenizer.model", "result.json"}
    rows, result = trained_run.metrics(), trained_run.result()
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert result.val_loss < 0.7 * rows[0]["train/loss"]
    assert (result.steps, result.tokens) == (60, 60 * 4 * 16)
    assert result.best_val_bpb == min(row["val/bpb"] for row in rows if "val/bpb" in row)
    assert [row["step"] for row in rows if metrics.MAX_ATTENTION_LOGIT in row] == [15, 30, 45, 60]
    for name in "last", "best":
        assert torch.load(trained_run.checkpoint(name), weights_only=True)["format_version"] == 3


def test_bits_per_byte_is_the_plain_formula(small, tmp_path):
    text = "the cat sees 海 12.\na dog likes\tbread 7.\n" * 3
    (tmp_path / "val.txt").write_text(text, encoding="utf-8")
    run = train(*small, "data.val_path=val.txt")
    model = lm.load(run.path)
    ids = torch.tensor([model.tokenizer.eod_id, *model.tokenizer.encode(text)])
    pairs = zip(ids[:-1].split(16), ids[1:].split(16), strict=True)
    nats = sum(F.cross_entropy(model.logits(inputs), targets, reduction="sum").item() for inputs, targets in pairs)
    assert run.result().val_bytes == len(text.encode())
    assert run.result().val_bpb == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-5)


def test_training_is_a_plain_loop_however_the_batch_is_divided(small):
    arguments = *small, "optim=adamw", "model.dropout=0", "optim.warmup=0", "optim.schedule=linear", "optim.clip=0.5"
    arguments += "tokenizer.symbols=[<url>]", "loss.ignore_symbols=[<url>]", "loss.z_loss=0.01", "train.batch_size=8"
    config = config_of(*arguments)
    corpus = load_corpus(config)
    model, batches = fresh_model(config.model, 340, seed=0), TrainingBatches(corpus, 16, 8, 0, ["<url>"])
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    optimizer, losses = torch.optim.AdamW(groups, lr=config.optim.lr, betas=(0.9, 0.95)), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=8)
    for step in range(8):
        inputs, targets = map(torch.from_numpy, batches.batch(step))
        logits = model.logits(model(inputs))[targets != -1]
        losses.append(F.cross_entropy(logits, targets[targets != -1]))
        optimizer.zero_grad()
        (losses[-1] + 0.01 * logits.logsumexp(-1).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
    scores = []
    for size in 8, 3, 2:
        run = train(*arguments, f"train.micro_batch_size={size}", f"run.name=by{size}")
        assert [row["train/loss"] for row in run.metrics()] == pytest.approx([loss.item() for loss in losses], abs=1e-5)
        torch.testing.assert_close(weights_of(run), model.state_dict(), atol=2e-5, rtol=0)
        scores.append(run.result().val_bpb)
    assert scores == pytest.approx(scores[:1] * 3, abs=1e-5)


def test_a_seed_gives_the_same_weights_however_often_the_run_is_watched(small):
    first = train(*small, "seed=0")
    watched = train(
        *small, "seed=0", "run.name=again", "train.eval_every=1", "wandb.samples=true", "train.save_every=1"
    )
    assert same_weights(first, watched)
    assert not same_weights(first, train(*small, "seed=1"))


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_recomputing_changes_nothing(small, arch):
    arguments = *small, f"model/arch={arch}", "model.ple=true"
    assert same_weights(train(*arguments), train(*arguments, "train.recompute=true", "run.name=again"))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(small, precision):
    arguments = *small, "model.ple=true", "model.qk_norm=true"
    full, half = train(*arguments), train(*arguments, f"hardware.precision={precision}")
    assert 0 < abs(half.result().val_bpb - full.result().val_bpb) < 0.02
    assert half.metrics()[0][metrics.GRAD_NORM] == pytest.approx(full.metrics()[0][metrics.GRAD_NORM], rel=0.02)


def test_what_makes_a_run_another_run(small, tmp_path, text_folder):
    plain, copy = job_of(*small).id, shutil.copytree(text_folder, tmp_path / "copy")
    same = "train.micro_batch_size=1 hardware.threads=1 train.save_every=2 wandb.mode=offline run.name=x data.path=copy"
    same += " loss.chunk_tokens=7 loggers=csv callbacks=profiler"
    assert job_of(*small, *same.split()).id == plain
    other = "model.ple=true seed=1 optim.lr=0.1 train.steps=9 train.batch_size=2 loss.z_loss=0 hardware.devices=2"
    other += " hardware.precision=bf16 tokenizer.type=char data.max_tokens=500"
    assert len({plain, *(job_of(*small, change).id for change in other.split())}) == 11
    (copy / "0.txt").write_text("edited")
    assert job_of(*small, "data.path=copy").id != plain


def test_budgets(small):
    arguments = [argument for argument in small if not argument.startswith("train.steps")]
    assert job_of(*arguments, "train.tokens=650").steps == 11
    job = job_of(*arguments, "train.epochs=2")
    assert 0 <= job.tokens - 2 * job.tokens_per_pass < 64


def test_a_finished_run_is_skipped_and_its_config_repeats_it(small, tmp_path, text_folder, capsys):
    shutil.copytree(text_folder, tmp_path / "ログ ${x} (1)")
    arguments = *small, "data.path=ログ ${x} (1)", "run.name=実験 ${y}"
    main(list(arguments))
    [first] = runs_in("runs/実験 ${y}")
    shown, written = capsys.readouterr(), (first.path / "result.json").stat().st_mtime_ns
    assert all(part in shown.out for part in ("bits per byte", "Sample:", "lm generate 'runs/実験 ${y}/", "Passes"))
    assert all(line.startswith("Warning: ") for line in shown.err.splitlines())
    main(list(arguments))
    assert "already finished" in capsys.readouterr().out
    assert (first.path / "result.json").stat().st_mtime_ns == written
    main(["--config", str(first.path / "config.yaml"), "run.root=again"])
    [again] = runs_in("again/実験 ${y}")
    assert losses_of(again) == losses_of(first)


@pytest.mark.parametrize("path", [".", "*.txt"])
def test_training_from_inside_the_texts_own_folder(small, text_folder, tmp_path, monkeypatch, path):
    monkeypatch.chdir(shutil.copytree(text_folder, tmp_path / "notes [1]"))
    assert train(*small, f"data.path={path}").manifest().data_fingerprint == job_of(*small).data_fingerprint


def test_a_dry_run_estimates_and_writes_nothing(small, capsys):
    main([*small, "run.dry=true"])
    assert "would take about" in capsys.readouterr().out
    assert not Path("runs").exists()


def test_overfitting_is_pointed_out(small, capsys):
    train(*small, "data.max_tokens=30", "train.steps=100", "optim.lr=0.05", "model.dropout=0", "train.eval_every=10")
    warnings = capsys.readouterr().err
    assert "overfits" in warnings
    assert "passes over the text, the model may overfit" in warnings


def test_fine_tuning_starts_from_the_model_and_keeps_its_tokenizer(trained_run, text_folder, tmp_path, capsys):
    arguments = f"train.init_from={trained_run.path}", f"data.path={text_folder}", f"run.root={tmp_path}"
    arguments += "train.steps=1", "optim.lr=1e-6", "wandb.mode=disabled", "hardware=cpu", "hardware.precision=fp32"
    tuned = train(*arguments)
    assert tuned.result().val_bpb == pytest.approx(trained_run.result().val_bpb, abs=1e-3)
    start, first = tuned.metrics()
    assert (start["step"], start["tokens"], first["step"], "train/loss" in start) == (0, 0, 1, False)
    assert start["val/bpb"] == pytest.approx(trained_run.result().val_bpb, rel=1e-6)
    assert f"Before fine-tuning: {start['val/bpb']:.4f}" in capsys.readouterr().out
    ruined = train(*arguments, "optim.lr=3", "optim.warmup=0")
    assert ruined.result().val_bpb > ruined.result().best_val_bpb == ruined.metrics()[0]["val/bpb"]
    assert "Fine-tuning made the model worse" in capsys.readouterr().err
    assert tuned.manifest().tokenizer_fingerprint == trained_run.manifest().tokenizer_fingerprint
    with pytest.raises(SystemExit):
        main([*arguments, "model.n_heads=4"])
    assert "model.n_heads=4 does not fit" in capsys.readouterr().err


@pytest.mark.parametrize("at_a_time", [120, 10_000])
def test_max_attention_logit_is_over_the_visible_keys_of_every_layer(monkeypatch, at_a_time):
    monkeypatch.setattr("lm.training.recorder.PROBED_LOGITS", at_a_time)
    model, tokens, expected = small_model(arch="gpt2"), torch.arange(13), []
    x = (model.embedding(tokens[:12]) + model.positions.weight)[None]
    for block in model.blocks:
        q, k, _ = block.attention.qkv(block.attention_norm(x))[0].view(12, 3, 2, 8).unbind(1)
        expected += [(q[i, h] @ k[j, h]).item() / 8**0.5 for i in range(12) for j in range(i + 1) for h in range(2)]
        x = block(x, Context(tokens[None, :12], tokens[None, :12], 12))
    assert max_attention_logit(model, tokens.numpy()) == pytest.approx(max(expected), rel=1e-5)


def test_scoring_turns_tf32_off_and_back_on(small, in_step):
    seen = set()

    def note(model, _):
        seen.add((model.training, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))

    def watch(module):
        in_step(8, lambda _: hook.remove())
        hook = module.model.register_forward_pre_hook(note)

    in_step(1, watch)
    train(*small)
    assert seen == {(True, True, True), (False, False, False)}


def test_scoring_is_exact_and_leaves_torchs_newer_switch_as_it_was():
    model = small_model()
    operations = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul
    with exactly(model):  # which puts all back afterwards
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        with exactly(model):
            assert [operation.fp32_precision for operation in operations] == ["ieee"] * 3
        assert [operation.fp32_precision for operation in operations] == ["tf32", "ieee", "bf16"]


def test_more_than_eight_compiled_arms_fit_in_one_process(small, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda call, options=None, **how: compile(call, backend="eager", **how))
    monkeypatch.setattr("torch._dynamo.config.recompile_limit", 8)
    job = replace(job_of(*small), compile=True)
    for size in range(2, 11):
        kernel = TrainingModule(small_model(), job).objective.kernel
        assert kernel(torch.zeros(3, size), torch.zeros(3, dtype=torch.long), 0.0)[0][0] == pytest.approx(
            3 * math.log(size)
        )


def test_wandb_mirrors_the_record_and_gets_no_text(trained_run):
    [logged] = read_offline_runs(trained_run.path)
    assert logged.config["model"]["ple"] is True
    for ours, theirs in zip(trained_run.metrics(), logged.history, strict=True):
        assert {key: value for key, value in theirs.items() if not key.startswith("_")} == pytest.approx(ours)
    names = {name for constant, name in vars(metrics).items() if constant.isupper()}
    assert names - trained_run.metrics()[-1].keys() == {
        *(metrics.MFU, metrics.EXTRA_LOSS, metrics.VAL_LOSS_TRAINED, metrics.VAL_BPB_TRAINED)
    }


@pytest.mark.integration
def test_samples_and_labels_go_to_wandb_on_request(small):
    labels = "wandb.name=ple-${model.ple}-${seed}", "wandb.notes=a first try, with [2] layers", "wandb.tags=[chat,猫,2]"
    [logged] = read_offline_runs(train(*small, "wandb.mode=offline", "wandb.samples=true", *labels).path)
    assert (logged.name, logged.notes, logged.tags) == (
        "ple-False-0",
        "a first try, with [2] layers",
        ("chat", "猫", "2"),
    )
    assert any(row.get("sample") for row in logged.history)


def test_non_embedding_parameters_leave_out_the_tables(trained_run):
    tables = ["embedding.weight", "ple.table.weight"]
    others = sum(weight.numel() for name, weight in weights_of(trained_run).items() if name not in tables)
    assert trained_run.result().non_embedding_parameters == others


def test_a_wandb_failure_does_not_stop_training(small, capsys):
    assert train(*small, "wandb.mode=offline", "wandb.project=a/b").status() == "finished"
    assert "W&B failed" in capsys.readouterr().err


def test_auto_compiles_only_long_runs_and_never_without_a_compiler(monkeypatch):
    assert not should_compile("auto", "cpu", 1e12)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not should_compile("auto", "cpu", 1e18)
    with pytest.raises(lm.UserError, match="compiler"):
        should_compile(True, "cpu", 1e18)


@pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")
def test_a_resumed_run_keeps_its_choice_to_compile(small):
    run = train(*small)
    assert not job_of(*small).compile
    run.write(replace(run.manifest(), hardware=run.manifest().hardware | {"compiled": True}))
    assert job_of(*small).compile


def test_a_newer_format_is_refused(trained_run, tmp_path):
    folder = shutil.copytree(trained_run.model, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"format_version": 99}))
    with pytest.raises(lm.UserError, match="Upgrade lm"):
        lm.load(folder)


def test_a_score_that_worsens_on_fresh_text_is_blamed_on_the_rate(small, capsys):
    train(*small, "optim=adamw", "optim.lr=30", "optim.warmup=8", "train.eval_every=1")
    warnings = capsys.readouterr().err
    assert ("Lower the learning rate" in warnings, "overfits" in warnings) == (True, False)
