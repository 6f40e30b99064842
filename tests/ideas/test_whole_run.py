"""Ideas about the schedule, the batch, the loss, the prediction, the text and the kept weights."""

import ast
import math
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import config_of, job_of, losses_of, random_ids, same_weights, train, weights_of
from manual.blocks import block_with
from transformers import AutoModelForCausalLM

import lm
from lm.cli import main as command
from lm.ideas.examine import examine
from lm.inference.scoring import losses_by_token, windows
from lm.model.config import ModelConfig
from lm.ops import IGNORE
from lm.ops.devices import can_compile
from lm.storage.checkpoint import load_checkpoint
from lm.train import main
from lm.training.job import load_corpus
from lm.training.module import MicroBatch, TrainingModule
from lm.training.starting_model import read_training_text, starting_model

EXAMPLES = block_with("# whole_run.py")
FUNCTIONS = {node.name: node for node in ast.parse(EXAMPLES).body if isinstance(node, ast.FunctionDef)}
WORDS = {name: f"ideas.{name}=true" for name in FUNCTIONS} | {"inverse_root": "optim.schedule=inverse_root"}
SHORT_FIRST = """\
def edit(batch, context):
    keep = context.positions < 4 + context.progress * model.config.context
    return batch.replace(weights=batch.weights * keep * (1 + batch.inputs % 3))
model.edit_batch(edit)"""


@pytest.fixture
def examples(small):
    Path("whole_run.py").write_text(EXAMPLES, encoding="utf-8")
    return [*small, "plugins=whole_run.py"]


@pytest.fixture
def everything(examples, plugin):
    return [*examples, f"plugins=[whole_run.py,{plugin(short=SHORT_FIRST)}]", "ideas.short=true", *WORDS.values()]


def refusal(arguments, capsys):
    with pytest.raises(SystemExit):
        main(list(arguments))
    return capsys.readouterr().err


def test_each_of_the_manuals_seven_examples_is_short_and_changes_the_run(small, examples):
    assert len(FUNCTIONS) == 7
    assert all(node.end_lineno - node.lineno < 20 for node in FUNCTIONS.values())
    quick = "train.steps=4", "train.eval_every=4", "model.n_layers=1"
    runs = [train(*small, *quick), *(train(*examples, word, *quick) for word in WORDS.values())]
    assert len({run.manifest().id for run in runs}) == len({run.result().val_bpb for run in runs}) == 8


def test_together_they_resume_exactly_and_the_model_gives_its_score(everything, in_step, capsys):
    arguments = *everything, "train.micro_batch_size=3", "train.eval_every=8"
    whole = train(*arguments, "run.name=whole")
    in_step(5, lambda _: signal.raise_signal(signal.SIGINT))
    assert "saved at step 5" in refusal(arguments, capsys)
    resumed = train(*arguments, "train.recompute=true")
    assert same_weights(resumed, whole)
    assert losses_of(resumed) == losses_of(whole)

    plugins = job_of(*everything).config.plugins
    corpus, ours = load_corpus(config_of(*everything)), lm.load(whole.path, plugins=plugins)
    nats = losses_by_token(ours.model, corpus.val, windows(len(corpus.val), 16)).sum()
    assert nats / math.log(2) / corpus.val_bytes == pytest.approx(whole.result().val_bpb, abs=1e-6)

    command(["export", str(whole.path), "--to", "hf", "--out", "hf", *(f"--plugin={file}" for file in plugins)])
    theirs, ids = AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True), random_ids(2, 14)
    torch.testing.assert_close(theirs(ids).logits, ours.logits(ids), atol=1e-4, rtol=0)
    [new] = ours.generate(ids[:1, :4], temperature=0, max_new_tokens=10, stop_tokens=[])
    assert ours.logits([*ids[0, :4].tolist(), *new])[3:-1].argmax(-1).tolist() == new


@pytest.mark.integration
def test_together_they_give_the_same_run_however_it_is_divided(everything):
    arguments = *everything, "model.dropout=0", "optim=adamw", "train.steps=3", "train.eval_every=3"
    one = train(*arguments)
    two = train(*arguments, "hardware.devices=2", "train.micro_batch_size=1", "loss.chunk_tokens=5")
    torch.testing.assert_close(weights_of(one), weights_of(two), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(not can_compile("cpu"), reason="needs a compiler")
@pytest.mark.parametrize("smoothing", ["true", "false"])
def test_together_they_are_compiled_once(everything, smoothing):
    arguments = *everything, f"ideas.label_smoothing={smoothing}", "optim=adamw", "train.steps=20"
    eager = train(*arguments, "hardware.compile=false", "run.name=eager")
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    compiled = train(*arguments, "hardware.compile=true")
    assert 0 < torch._dynamo.utils.counters["stats"]["unique_graphs"] < 10
    assert compiled.result().val_bpb == pytest.approx(eager.result().val_bpb, abs=1e-3)


@pytest.mark.parametrize("words", [[], ["ideas.label_smoothing=true"], ["ideas.copy_mix=true"]])
def test_the_loss_is_the_weighted_mean_of_the_plain_formula(everything, examples, words):
    plugins = next(word for word in everything if word.startswith("plugins=["))
    job = job_of(
        *examples, plugins, "ideas.short=true", *words, "model.dropout=0", "loss.chunk_tokens=5", "loss.z_loss=0"
    )
    model, ids = starting_model(job, load_corpus(job.config).tokenizer), random_ids(4, 17)
    inputs, targets = ids[:, :-1], ids[:, 1:].masked_fill(ids[:, 1:] % 5 == 0, IGNORE)
    module = TrainingModule(model, job)
    module.steps_done = 2
    found = module.training_step(MicroBatch(inputs, targets, 1.0, 0, slice(0, 4)))

    weights = (torch.arange(16) < 4 + 16 * 2 / 8) * (1 + inputs % 3) * (targets != IGNORE)
    smoothing = 0.1 if "ideas.label_smoothing=true" in words else 0
    losses = F.cross_entropy(model.predict(inputs).logits().mT, ids[:, 1:], reduction="none", label_smoothing=smoothing)
    wanted = (losses * weights).sum() / weights.sum()
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (found, wanted))
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_a_schedule_sets_the_rate_after_the_warm_up(examples):
    run = train(*examples, "optim.schedule=inverse_root", "optim.knee=0.25")
    wanted = [0.03 * min(1, (step + 1) / 2) * min(1, (2 / max(step, 1e-9)) ** 0.5) for step in range(8)]
    assert [row["train/lr"] for row in run.metrics()] == pytest.approx(wanted)
    assert job_of(f"run.resume={run.path}").own_code.schedule.options == {"knee": 0.25}


def test_a_schedule_is_a_level_like_any_other(examples, capsys):
    results = lm.sweep(*examples, "optim.schedule=wsd,inverse_root", "optim.knee=0.25", "train.steps=4")
    assert results.effects[["factor", "level"]].to_numpy().tolist() == [["optim.schedule", "inverse_root"]]
    assert "does nothing" not in capsys.readouterr().err.replace("model.d_ple does nothing", "")
    config_of(*examples, "optim.knee=0.25")
    assert "optim.knee does nothing, since no job uses its schedule" in capsys.readouterr().err


def test_an_edited_schedule_is_another_run(examples):
    before = job_of(*examples, "optim.schedule=inverse_root").id
    Path("whole_run.py").write_text(EXAMPLES.replace("** 0.5", "** 0.6"), encoding="utf-8")
    assert job_of(*examples, "optim.schedule=inverse_root").id != before


def test_the_average_is_what_is_kept(small, plugin):
    arguments = *small, "optim.schedule=linear", "optim.final_lr_ratio=1", "train.eval_every=9"
    steps = [load_checkpoint(train(*arguments, f"train.steps={n}").checkpoint("last"))["model"] for n in (1, 2, 3)]
    file = plugin(mean="model.average_weights(lambda step, progress: 1 / step)")
    run = train(*arguments, "train.steps=3", f"plugins={file}", "ideas.mean=true")
    mean = {name: sum(weights[name] for weights in steps) / 3 for name in steps[0]}
    torch.testing.assert_close(weights_of(run), mean)
    torch.testing.assert_close(load_checkpoint(run.checkpoint("last"))["unaveraged"], dict(steps[-1]))


def test_an_idea_reads_the_training_text_alone_and_not_what_is_masked(examples):
    job = job_of(*examples, "ideas.frequent_first=true", "tokenizer.symbols=[<url>]", "loss.ignore_symbols=[<url>]")
    corpus = load_corpus(job.config)
    model = starting_model(job, corpus.tokenizer)
    read_training_text(model.readers(), job.config, corpus)
    counts = np.bincount(corpus.train, minlength=model.vocab_size)
    assert counts[corpus.tokenizer.token_id("<url>")] > 0
    counts[corpus.tokenizer.token_id("<url>")] = 0
    assert model.head.bias.exp().round().tolist() == (counts + 1).tolist()


@pytest.mark.parametrize(
    "body",
    [
        "model.edit_logits(lambda logits, context: logits + 5 * (context.progress == 1))",
        "def spoil(logits, context):\n    if not model.training and len(logits) > 2:\n        context.ids.fill_(4)\n"
        "    return logits + 5\nmodel.edit_logits(spoil)",
        "model.edit_loss(lambda chunk, context: chunk.losses - 5 + 1e-9 * chunk.logits[:, 0])",
        "def spoil(tokens, weights):\n    tokens.zero_()\n    model.norm.weight.add_(1e-7)\nmodel.read_text(spoil)",
    ],
)
def test_a_larger_sum_a_smaller_loss_or_spoilt_tokens_gain_nothing(small, plugin, body):
    plain, cheat = train(*small), train(*small, f"plugins={plugin(cheat=body)}", "ideas.cheat=true")
    assert cheat.result().val_bpb == pytest.approx(plain.result().val_bpb, abs=1e-3)


PEEK = "50 * F.one_hot(context.ids.roll(-1, 1), model.vocab_size)"
REMEMBER = """\
model.register_buffer("seen", torch.zeros(model.vocab_size))
def remember(logits, context):
    logits = logits + model.seen
    if not model.training:
        model.seen = model.seen + context.ids.flatten().bincount(minlength=model.vocab_size)
    return logits
model.edit_logits(remember)"""
SMUGGLE = """\
seen = []
def note(logits, context):
    if not model.training:
        seen[:] = [context.ids[0, 0]]
    return logits
model.edit_logits(note)
model.edit_batch(lambda batch, context: batch.replace(inputs=batch.inputs * 0 + sum(seen)))"""
FORGET = """\
counts = torch.zeros(model.vocab_size)
model.read_text(lambda tokens, weights: counts.copy_(tokens.bincount(weights, model.vocab_size)))
model.edit_logits(lambda logits: logits + counts.log1p())"""


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (f"model.edit_logits(lambda logits, context: logits + {PEEK})", "see later tokens"),
        (f"model.edit_logits(lambda logits, context: logits + (context.progress == 1) * {PEEK})", "see later tokens"),
        (f"model.edit_logits(lambda logits, context: logits + (context.progress == 0) * {PEEK})", "tokens in training"),
        (REMEMBER, "remembers the text that it is scored on"),
        (SMUGGLE, "remembers the text that it is scored on"),
        (FORGET, "would not be saved"),
        ("model.read_text(lambda tokens, _: model.register_buffer('late', tokens.float()))", "would not be saved"),
        ("model.edit_batch(lambda batch, context: batch.replace(inputs=batch.targets))", "its own target"),
        ("model.edit_batch(lambda batch, context: batch.replace(weights=0 * batch.weights))", "a weight of 0"),
        ("model.edit_batch(lambda batch, context: batch.replace(weights=-batch.weights))", "negative"),
        (
            "model.edit_batch(lambda batch, context: batch.replace(inputs=batch.inputs[:, :3]))",
            r"\(2, 3\) as batch.inp",
        ),
        ("model.edit_batch(lambda batch, context: batch.replace(inputs=batch.inputs + 99))", "outside the vocabulary"),
        ("model.edit_batch(lambda batch, context: None)", "Return batch.replace"),
        ("model.edit_loss(lambda chunk, context: chunk.losses.mean())", "one loss for each token"),
        ("model.edit_loss(lambda chunk, context: chunk.losses / chunk.losses.sum())", "each token alone"),
        ("model.edit_logits(lambda logits: logits[..., :5])", "one output for each token"),
        ("model.average_weights(lambda step, progress: 2)", "from 0 to 1"),
        ("model.average_weights(0.9)", "takes a function"),
        ("model.edit_batch(lambda batch, context: batch)", "changes nothing"),
        ("model.edit_loss(lambda chunk, context: chunk.losses)", "changes nothing"),
        ("model.edit_logits(lambda logits: logits)", "changes nothing"),
        ("model.read_text(lambda tokens, weights: None)", "changes nothing"),
        ("model.average_weights(lambda step, progress: 1)", "changes nothing"),
    ],
)
def test_a_cheat_a_slip_or_an_idle_hook_is_refused(ideas, body, words):
    with pytest.raises(lm.UserError, match=words):
        examine(ModelConfig(n_layers=1, d_model=16, n_heads=2, context=12), 50, 0, ideas(mine=body))


def test_an_idea_that_acts_for_a_tenth_of_the_run_is_not_idle(ideas):
    body = "wrap(model, lambda part, y, context: y * (1 + (0.6 < context.progress < 0.7)))"
    assert examine(ModelConfig(n_layers=1, d_model=16, n_heads=2, context=12), 50, 0, ideas(mine=body)).parameters


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("def mine(progress): return float('nan') if progress > 0.8 else 1", "returns nan at progress 0.875"),
        ("def mine(progress): return -1", "Return a number of 0 or more"),
        ("def mine(progress): return None", "returns None"),
        ("def mine(progress): return 1 / progress", "ZeroDivisionError"),
        ("def mine(progress): return 0", "is 0 at every step"),
        ("def mine(progress): return random.random()", "asked twice"),
        ("def mine(): return 1", "Write mine(progress)"),
        ("def mine(progress, warmup=3): return warmup", "The key optim.warmup exists"),
        ("def main(progress): return 1", "There is no schedule 'mine'"),
    ],
)
def test_a_bad_schedule_is_refused_before_training(small, capsys, function, words):
    Path("mine.py").write_text(f"import lm, random\n@lm.schedule\n{function}\n")
    assert words in refusal([*small, "plugins=mine.py", "optim.schedule=mine"], capsys)
    assert not Path("runs").exists()
