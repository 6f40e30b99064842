"""An idea as an ordinary factor of real runs."""

import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import config_of, job_of, losses_of, random_ids, runs_in, same_weights, small_model, train, weights_of
from transformers import AutoModelForCausalLM
from wandb_files import read_offline_runs

import lm
from lm.cli import main as command
from lm.launch.planning.planner import sketch_job
from lm.launch.running.in_process import train_here
from lm.ops.devices import can_compile
from lm.plugins.catalog import built_in_ideas
from lm.storage import metrics
from lm.train import main
from lm.training.job import OwnCode
from lm.training.module import MicroBatch, TrainingModule

GATE = "wrap(model, lambda part, y, context: part.gate * y, gate=0.0)"
# It draws random numbers, adds a loss, looks back, and is called through a wrapper that passes no context.
BUSY = """\
def busy(part, y, context):
    context.add_loss(0.01 * y.square().mean())
    return F.dropout(y, 0.2, part.training) + part.gate * context.earlier(y)
wrap(model, busy, gate=0.0)
for block in model.blocks:
    block.attention = nn.Sequential(block.attention, nn.Tanh())"""
LIBRARY = [f"ideas.{name}=true" for name in ("bigram", "value_residual", "softcap", "mixture_of_experts")]


def refusal(run, arguments, capsys):
    with pytest.raises(SystemExit):
        run([str(argument) for argument in arguments])
    return capsys.readouterr().err


def test_only_the_runs_that_use_a_plugin_depend_on_its_code(small, plugin):
    def ids(body):
        file = f"plugins={plugin('mine.py', gate=body)}"
        return [job_of(*small, file, f"ideas.gate={on}").id for on in ("false", "true")]

    baseline, arm = ids(GATE)
    assert baseline == job_of(*small).id != arm
    assert ids(f"'''Words.'''\n{GATE}  # more") == [baseline, arm]
    assert [a == b for a, b in zip(ids(GATE.replace("0.0", "0.5")), [baseline, arm], strict=True)] == [True, False]


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_an_ideas_random_numbers_leave_the_dropout_masks_alone(small, plugin, arch):
    file = plugin(noisy="wrap(model, lambda part, y, context: y + 1e-9 * part.training * torch.randn_like(y))")
    plain, noisy = (
        train(*small, f"model/arch={arch}", *more) for more in ([], [f"plugins={file}", "ideas.noisy=true"])
    )
    assert [loss for _, loss, _ in losses_of(noisy)] == pytest.approx(
        [loss for _, loss, _ in losses_of(plain)], abs=1e-4
    )


def test_ideas_resume_and_recompute_exactly(small, plugin, in_step, capsys):
    file = plugin("mine.py", busy=BUSY)
    arguments = (
        *small,
        f"plugins={file}",
        "ideas.busy=true",
        *LIBRARY,
        "model.attn_dropout=0.1",
        "train.micro_batch_size=2",
    )
    job = job_of(*arguments, "run.name=whole", "wandb.mode=offline")
    train_here(job)
    whole = job.folder
    in_step(5, lambda _: signal.raise_signal(signal.SIGINT))
    assert "saved at step 5" in refusal(main, [*arguments, "train.recompute=true"], capsys)
    stopped = job_of(*arguments).folder
    assert "ideas.softcap=true, and cannot go on with false" in refusal(
        main, [f"run.resume={stopped.path}", "ideas.softcap=false"], capsys
    )
    plugin("mine.py", busy=BUSY.replace("0.01", "0.02"))
    copy = stopped.plugins / "mine.py"
    assert f"plugins={copy.absolute()}" in refusal(main, [f"run.resume={stopped.path}"], capsys)
    main([f"run.resume={stopped.path}", f"plugins={copy}"])
    assert same_weights(stopped, whole)
    assert all(row[metrics.EXTRA_LOSS] > 0 for row in whole.metrics())
    assert read_offline_runs(whole.path)[0].config["ideas"]["softcap"] == {"on": True, "cap": 15}


@pytest.mark.integration
def test_two_ranks_agree_with_one(small):
    arguments = *small, *LIBRARY[1:], "ideas.mixture_of_experts.balance=0", "model.context=4"
    arguments += "model.dropout=0", "optim=adamw", "train.steps=3", "train.recompute=true", "data.val_path=val.txt"
    Path("val.txt").write_text("the cat sees rain")
    one, two = train(*arguments), train(*arguments, "hardware.devices=2")
    torch.testing.assert_close(weights_of(one), weights_of(two), atol=1e-4, rtol=0)


def step_of(chosen, compile=False, **settings):
    job = sketch_job(
        config_of("model=tiny", "hardware=cpu", "hardware.precision=fp32", "loss.chunk_tokens=5", "loss.z_loss=0.01")
    )[0]
    job = replace(job, compile=compile, own_code=OwnCode(chosen), model_facts=replace(job.model_facts, draws=True))
    model, ids = chosen.applied_to(small_model(**settings)), random_ids(2, 13)
    loss = TrainingModule(model, job).training_step(MicroBatch(ids[:, :-1], ids[:, 1:], 24.0, dropout_seed=0))
    return model, ids, (loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))


def test_the_loss_through_any_head_is_the_plain_one(ideas):
    model, ids, found = step_of(
        ideas("softcap", mine="model.head = nn.Sequential(nn.Linear(16, 16), model.head, nn.Tanh())")
    )
    logits = model.predict(ids[:, :-1]).logits().flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten()) + 0.01 * logits.logsumexp(1).square().mean()
    torch.testing.assert_close(found, (loss, *torch.autograd.grad(loss, list(model.parameters()))))


@pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_compiled_ideas_give_the_eager_loss_and_gradients(ideas):
    chosen = ideas(busy=BUSY)
    compiled, eager = (step_of(chosen, compile, dropout=0.1)[2] for compile in (True, False))
    torch.testing.assert_close(compiled, eager, atol=1e-5, rtol=1e-4)


def test_a_model_runs_only_the_plugin_that_is_named(small, plugin, capsys):
    file = plugin("mine.py", gate=f"open('ran', 'w').close()\n{GATE}")
    main([*small, f"plugins={file}", "ideas.gate=true", "ideas.softcap=true"])
    [run], ids = runs_in("runs/default"), [5, 6, 7]
    assert f"--plugin {file}" in capsys.readouterr().out
    assert (run.plugins / "mine.py").read_text() == file.read_text()
    Path("ran").unlink()
    for words in (
        ["generate", run.path],
        ["eval", run.checkpoint("best")],
        ["export", run.model, "--to", "hf", "--out", "out"],
        ["inspect", f"run.resume={run.path}"],
    ):
        assert "--plugin FILE" in refusal(command, words, capsys)
    assert "plugins=FILE" in refusal(main, [*small, f"train.init_from={run.path}"], capsys)
    command(["report", "runs"])
    main(["--config", str(run.path / "config.yaml"), "--cfg", "job"])
    assert not Path("ran").exists()

    moved = shutil.copytree(run.model, "moved")
    assert not list(Path(moved).glob("**/*.py"))
    logits = lm.load(moved, plugins=file).logits(ids)
    command(["eval", str(run.path), "--plugin", str(run.plugins / "mine.py")])
    shown = capsys.readouterr()
    assert (f"{run.result().val_bpb:.4f} bits per byte" in shown.out, "changed" in shown.err) == (True, False)
    edited = plugin("mine.py", gate=GATE.replace("* y", "* y * 2"), softcap="1 / 0")
    assert not torch.equal(lm.load(moved, plugins=[edited]).logits(ids), logits)
    assert "code of the idea gate has changed" in capsys.readouterr().err
    with pytest.raises(lm.UserError, match="does not fit the model that its ideas now make"):
        lm.load(moved, plugins=plugin(gate=GATE.replace("gate", "gain")))


def test_fine_tuning_adds_ideas_to_a_plain_model_and_keeps_those_of_another(trained_run, small, capsys):
    rest = small[-1], "train.steps=1", "optim.lr=1e-7", "wandb.mode=disabled"
    first = train(*rest, f"train.init_from={trained_run.path}", "ideas.short_conv=true")
    second = train(*rest, f"train.init_from={first.path}")
    assert list(second.config()["ideas"]) == ["short_conv"]
    assert second.result().val_bpb == pytest.approx(trained_run.result().val_bpb, abs=1e-3)
    assert "ideas.softcap" in refusal(main, [*rest, f"train.init_from={first.path}", "ideas.softcap=true"], capsys)


@pytest.mark.parametrize("cacheable", [True, False])
def test_an_export_carries_the_ideas_along(small, plugin, tmp_path, capsys, cacheable):
    (tmp_path / "sizes.py").write_text("SCALE = 0.5")
    fixed = "from sizes import SCALE\nmodel.norm.register_buffer('fixed', torch.rand(32), persistent=False)\n"
    fixed += "shift = torch.rand(32)\n"
    looking = "context.earlier(y, 2)" if cacheable else "y.cumsum(1)"
    file = plugin(
        mine=fixed + f"wrap(model, lambda part, y, context: y + SCALE * shift * model.norm.fixed * {looking})",
        secret="1",
    )
    every = [f"ideas.{name}=true" for name in built_in_ideas() if name != "relu_squared"]
    run = train(*small, f"plugins={file}", "ideas.mine=true", *(every if cacheable else ["ideas.relu_squared=true"]))
    assert ("generates without the cache" not in capsys.readouterr().err) == cacheable
    assert "ideas.mine" in refusal(command, ["export", run.path, "--to", "gguf", "--out", "gguf"], capsys)
    command(["export", str(run.path), "--to", "hf", "--out", "hf", "--plugin", str(file)])
    code = "".join(source.read_text() for source in Path("hf").glob("*.py"))
    assert not any(words in code for words in ("\nimport lm", "\nfrom lm", "secret"))

    ours, theirs = lm.load(run.path, plugins=file), AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True)
    ids = random_ids(2, 16)
    torch.testing.assert_close(theirs(ids).logits, ours.logits(ids), atol=1e-4, rtol=0)
    greedy = theirs.generate(ids[:, :4], do_sample=False, max_new_tokens=10, eos_token_id=None)
    assert greedy[:, 4:].tolist() == ours.generate(ids[:, :4], temperature=0, max_new_tokens=10, stop_tokens=[])
    assert json.loads(Path("hf/generation_config.json").read_text()).get("use_cache", True) == cacheable


def test_inspect_shows_an_ideas_own_parameters_and_flops(capsys):
    command(["inspect", "model=tiny", "hardware=cpu", "ideas.gated_attention=true", "ideas.short_conv=true"])
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert {"ideas.gated_attention 1,024", "ideas.short_conv 2,048", "of that, ideas.gated_attention 6,144"} <= lines
    assert not any("not known" in line for line in lines)


OPTIMIZERS = """\
import lm, torch

class Own(torch.optim.Optimizer):
    def __init__(self, weights, lr, fault=""):
        super().__init__(weights, {"lr": lr, "steps": 0})
        self.fault, self.calls, self.rate = fault, 0, lr

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["steps"] += 1
            rate = self.rate if self.fault == "rate" else group["lr"]
            for weight in group["params"]:
                weight -= rate * weight.grad.sign() / (self.calls if self.fault == "state" else group["steps"])

@lm.optimizer
def own(model, lr=0.01, fault=""):
    weights = list(model.parameters())[fault == "some":]
    return Own(weights, 0.1 if fault == "lr" else lr, fault)

@lm.optimizer
def plain_adamw(model, lr, weight_decay=0.1):
    by_rank = [[p for p in model.parameters() if p.dim() == n] for n in (1, 2)]
    groups = [{"params": by_rank[0], "weight_decay": 0}, {"params": by_rank[1], "weight_decay": weight_decay}]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.95))
"""


def test_a_plugins_optimizer_gets_the_schedule_and_clipping_and_resumes(small, in_step, capsys):
    Path("mine.py").write_text(OPTIMIZERS)
    ours, theirs = train(*small, "optim=adamw"), train(*small, "plugins=mine.py", "optim=plain_adamw", "optim.lr=0.002")
    torch.testing.assert_close(weights_of(theirs), weights_of(ours), atol=1e-5, rtol=0)
    arguments = *small, "plugins=mine.py", "optim=own", "ideas.bigram=true"
    in_step(5, lambda _: signal.raise_signal(signal.SIGINT))
    refusal(main, arguments, capsys)
    assert same_weights(train(*arguments), train(*arguments, "run.name=whole"))
    assert lm.load(theirs.path).generate(max_new_tokens=5, min_new_tokens=5)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("some", "leaves out the parameter embedding.weight"),
        ("lr", "its lr argument"),
        ("state", "resume exactly"),
        ("rate", "the schedule"),
    ],
)
def test_a_faulty_optimizer_is_refused(small, capsys, fault, cause):
    Path("mine.py").write_text(OPTIMIZERS)
    assert cause in refusal(main, [*small, "plugins=mine.py", "optim=own", f"optim.fault={fault}"], capsys)
    assert not Path("runs").exists()


def test_an_exception_in_training_shows_the_users_line(small, plugin, capsys):
    file = plugin(late="wrap(model, lambda part, y, context: 2 * y if len(y) != 4 else 1 / 0)")
    message = refusal(main, [*small, f"plugins={file}", "ideas.late=true"], capsys)
    assert (f'File "{file}", line' in message, "Traceback" in message) == (True, False)
