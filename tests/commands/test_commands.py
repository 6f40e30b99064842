"""`lm.load`, `lm generate`, `lm eval` and `lm inspect`."""

import io
import json
import math
import random
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL, config_of, train
from hypothesis import given
from hypothesis import strategies as st

import lm
from benchmarks.loss_memory import peak_tensor_bytes
from lm.cli import main
from lm.inference.generation import Sampling, generate_ids
from lm.inference.memorization import find_copies
from lm.inference.scoring import windows
from lm.launch.planning.planner import sketch_job
from lm.model.init import fresh_model
from lm.training.measuring import inference_memory, rehearse_step, training_memory
from lm.training.module import MicroBatch, TrainingModule


@pytest.fixture(scope="module")
def model(trained_run):
    return lm.load(trained_run.path)


def test_text_ids_batches_and_streams_agree(model):
    options = {"max_new_tokens": 40, "min_new_tokens": 40, "seed": 3}
    text = model.generate("the cat", **options)
    assert "".join(model.stream("the cat", **options)) == text
    assert model.generate(["the cat", "猫"], **options) == [text, model.generate("猫", **options | {"seed": 4})]
    ids = model.generate([model.tokenizer.eod_id, *model.tokenizer.encode("the cat")], **options)
    assert model.tokenizer.decode(ids) == text
    assert model.generate("the cat", **options, stop=["."]) == text[: text.index(".")]


def test_a_space_at_the_end_of_a_prompt_does_not_mislead(model):
    options = {"max_new_tokens": 6, "temperature": 0}
    prompts = ["the cat", "my neighbour", "a dog sees"]
    texts = model.generate(prompts, **options)
    assert all(text.startswith(" ") for text in texts)
    assert model.generate([prompt + " " for prompt in prompts], **options) == [text[1:] for text in texts]


def test_tokens_are_banned_by_name_or_id(model):
    options = {"max_new_tokens": 200, "min_new_tokens": 200, "seed": 0}
    assert "<url>" in model.generate(**options)
    assert "<url>" not in (banned := model.generate(**options, banned=["<url>"]))
    assert model.generate(**options, banned=[model.tokenizer.token_id("<url>")]) == banned
    with pytest.raises(TypeError, match="temprature"):
        model.generate(temprature=0)


@pytest.mark.integration
def test_a_moved_model_loads_without_the_training_stack(trained_run, model, tmp_path):
    moved = shutil.copytree(trained_run.model, tmp_path / "moved")
    script = f"""import sys, lm
print(ascii(lm.load({str(moved)!r}).generate("a dog", seed=1, max_new_tokens=9)))
assert not {{"lightning", "hydra", "omegaconf", "wandb", "torch._dynamo"}} & sys.modules.keys()"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.strip() == ascii(model.generate("a dog", seed=1, max_new_tokens=9))


def test_a_checkpoint_opens_as_a_model(trained_run, model, command):
    assert torch.equal(lm.load(trained_run.checkpoint("last")).logits([5, 6]), model.logits([5, 6]))
    figures = json.loads(command("eval", trained_run.checkpoint("best"), "--json"))
    assert figures["bpb"] == pytest.approx(trained_run.result().best_val_bpb, rel=1e-5)


def test_generate_prints_the_prompt_and_its_continuation(trained_run, model, command):
    output = command("generate", trained_run.path, "--prompt", "a ${dog}, [b]", "--seed", 2, "--top-p", 0.9, "--ban", 5)
    assert output == "a ${dog}, [b]" + model.generate("a ${dog}, [b]", seed=2, top_p=0.9, banned=[5]) + "\n"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("generate nowhere", "nowhere is not a run"),
        ("generate RUN hello", "'hello' is not a run"),
        ("generate RUN --top-p 2", "top_p"),
        ("generate RUN --ban 99999", "99999"),
        ("generate RUN --ban <nope>", "<nope>"),
        ("generate RUN --device tpu", "tpu"),
        ("generate RUN --chat --prompt hi", "not trained on chats"),
        ("eval RUN --stride 99", "--stride"),
        ("eval RUN --data nowhere.txt", "nowhere.txt"),
        ("eval RUN --text-field body", "how to read --data"),
        ("eval RUN --limit 3", "without --tasks"),
        ("eval RUN --minutes 3", "without --memorization"),
        ("eval RUN --memorization --minutes 0", "--minutes"),
        ("export RUN --to hf --out RUN/hf --roles a b", "not trained on chats"),
        ("inspect model=tiny,micro", "sweep"),
        ("inspect model.plee=1", "model.ple"),
    ],
)
def test_bad_input_gets_one_message(trained_run, capsys, arguments, expected):
    with pytest.raises(SystemExit, match="1"):
        main([argument.replace("RUN", str(trained_run.path)) for argument in arguments.split()])
    output, message = capsys.readouterr()
    assert (output, message.count("\n")) == ("", 1)
    assert expected in message


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.model"])
def test_a_damaged_model_file_is_named(trained_run, tmp_path, name):
    folder = shutil.copytree(trained_run.model, tmp_path / "model")
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    with pytest.raises(lm.UserError, match=name):
        lm.load(folder)


def test_a_chat_model_answers_and_ends_its_turn(tmp_path, command, monkeypatch):
    rng, answers = random.Random(0), {"ping": "pong", "tick": "tock"}
    with (tmp_path / "chat.jsonl").open("w") as file:
        for _ in range(200):
            turns = [turn for q in rng.choices(list(answers), k=2) for turn in (("user", q), ("assistant", answers[q]))]
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file)
    settings = f"data.path={tmp_path / 'chat.jsonl'}", f"run.root={tmp_path}", "train.steps=80", "model.dropout=0"
    run = train(*SMALL, *settings, "loss.ignore_roles=[user]")
    monkeypatch.setattr(sys, "stdin", io.StringIO("tick\nping\n"))
    assert command("generate", run.path, "--chat", "--temperature", 0) == "assistant: tock\nassistant: pong\n"


@given(st.integers(2, 60), st.integers(1, 12), st.integers(1, 12))
def test_windows_score_every_token_once(length, context, stride):
    parts = windows(length, context, min(stride, context))
    assert [target for part in parts for target in range(part.end - part.scored + 1, part.end + 1)] == [
        *range(1, length)
    ]
    assert all(part.scored <= part.end - part.start <= context for part in parts)


def test_eval_repeats_the_runs_own_score(trained_run, command):
    figures = json.loads(command("eval", trained_run.path, "--json"))
    assert figures["bpb"] == pytest.approx(trained_run.result().val_bpb, rel=1e-5)


@pytest.mark.parametrize("more", [[], ["--memorization", "--samples", "1"]])
def test_eval_advises_its_flags_and_not_the_keys_of_training(trained_run, tmp_path, capsys, more):
    files = {"a.jsonl": (b'{"one": "x y", "two": "z"}\n', "--text-field"), "b.txt": (b"caf\xe9 au lait", "--encoding")}
    for name, (content, flag) in files.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(SystemExit):
            main(["eval", str(trained_run.path), "--data", str(tmp_path / name), *more])
        message = capsys.readouterr().err
        assert (flag in message, "data." in message) == (True, False)


def test_eval_with_stride_one_gives_each_token_all_the_context(trained_run, model, tmp_path, command):
    text = "my neighbour likes bread 3.\n猫 が見る 海 41.\n" * 3
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    ids = torch.tensor([model.tokenizer.eod_id, *model.tokenizer.encode(text)])
    losses = [F.cross_entropy(model.logits(ids[max(0, i - 16) : i])[-1], ids[i]).item() for i in range(1, len(ids))]
    figures = json.loads(command("eval", trained_run.path, "--data", tmp_path / "text.txt", "--stride", 1, "--json"))
    assert figures["perplexity"] == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)
    assert figures["bpb"] == pytest.approx(sum(losses) / math.log(2) / len(text.encode()), rel=1e-4)


@given(
    st.lists(st.text("ab", max_size=40), max_size=3),
    st.lists(st.text("ab", max_size=60), max_size=3),
    st.integers(2, 9),
)
def test_copies_are_those_that_brute_force_finds(samples, texts, length):
    covered = {
        (row, at + offset)
        for row, sample in enumerate(samples)
        for at in range(len(sample) - length + 1)
        if any(sample[at : at + length] in text for text in texts)
        for offset in range(length)
    }
    found = find_copies([sample.encode() for sample in samples], map(str.encode, texts), length)
    assert found.copied.sum() == len(covered)
    assert not covered or any(found.longest_passage in text for text in texts)


def test_memorization_finds_the_training_text_and_no_other(trained_run, tmp_path, command):
    arguments = "eval", trained_run.path, "--memorization", "--samples", 3, "--min-bytes", 12, "--json"
    (tmp_path / "other.txt").write_text("Nothing of the kind was ever said here.")
    assert json.loads(command(*arguments))["copied_fraction"] > 0.1
    assert json.loads(command(*arguments, "--data", tmp_path / "other.txt"))["copied_fraction"] == 0


def test_inspect_shows_exact_counts(command):
    lines = {" ".join(line.split()) for line in command("inspect", "model=micro_ple", "hardware=cpu").splitlines()}
    assert {"total 7,736,640", "PLE table 1,572,864", "without embeddings 5,115,200"} <= lines


@pytest.mark.parametrize(
    "settings", ["model.ple=true", "model/arch=gpt2 optim=adamw train.micro_batch_size=1", "train.recompute=true"]
)
def test_memory_estimates_are_near_what_the_allocator_sees(settings):
    config = config_of("model=tiny", "hardware=cpu", "train.batch_size=4", *settings.split())
    job, ids = sketch_job(config)[0], torch.ones(4, 128, dtype=torch.long)

    def training():
        module = TrainingModule(fresh_model(config.model, 4096, seed=0), job)
        part = ids[: job.micro_batch_size]
        for _ in range(2):
            rehearse_step(module, [MicroBatch(part, part, 1.0, 0)] * job.micro_batches_per_step)

    def inference():
        generate_ids(fresh_model(config.model, 4096, seed=0), ids.tolist(), Sampling(max_new_tokens=1))

    assert training_memory(job, 4096) == pytest.approx(peak_tensor_bytes(training), rel=0.15)
    assert inference_memory(job, 4096) == pytest.approx(peak_tensor_bytes(inference), rel=0.15)
