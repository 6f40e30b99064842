import json
import shutil

import pytest
import torch
from helpers import config_of, job_of, train
from transformers import AutoTokenizer

import lm
from lm.convert.exporting.targets import export
from lm.launch.running.in_process import train_here
from lm.plugins.catalog import built_in_ideas
from lm.training.job import load_corpus, training_batches
from lm.training.starting_model import starting_model


@pytest.fixture
def tuning(trained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [f"train.init_from={trained_run.path}", "hardware=cpu", "hardware.precision=fp32", "wandb.mode=disabled"]


@pytest.mark.parametrize(
    ("words", "optimizer", "rate"),
    [
        ("", "adamw", 0.003),
        ("optim=finetune", "adamw", 0.003),
        ("optim.lr=0.02", "adamw", 0.02),
        ("optim=muon", "muon", 0.03),
        ("tokenizer.vocab_size=340 tokenizer.type=bpe", "adamw", 0.003),
    ],
)
def test_the_optimizer_is_the_one_for_fine_tuning(tuning, capsys, words, optimizer, rate):
    optim = config_of(*tuning, "data=sotu", *words.split()).optim
    assert (optim.name, optim.lr) == (optimizer, rate)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "needs a text to train on"),
        ("data=sotu tokenizer.vocab_size=4096", "tokenizer.vocab_size does nothing"),
        ("data=sotu tokenizer.type=char", "tokenizer.type does nothing"),
        ("data=sotu tokenizer.path=other.model", "tokenizer.path does nothing"),
    ],
)
def test_what_would_be_replaced_or_ignored_is_refused(tuning, words, message):
    with pytest.raises(lm.UserError, match=message):
        config_of(*tuning, *words.split())


def test_each_generation_gets_the_text_in_a_new_order(tuning, trained_run, text_folder):
    child = train(*tuning, f"data.path={text_folder}", "train.steps=1")
    starts = [f"run.resume={trained_run.path}"], tuning, [f"train.init_from={child.path}"]
    configs = [config_of(*start, f"data.path={text_folder}") for start in starts]
    corpora = list(map(load_corpus, configs))
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert len({training_batches(config, corpora[0]).batch(0)[0].tobytes() for config in configs}) == 3


def test_a_large_model_gets_a_lower_rate_and_a_shorter_context(trained_run, tmp_path):
    large = shutil.copytree(trained_run.model, tmp_path / "large") / "config.json"
    settings = json.loads(large.read_text())
    settings["model"] |= {"n_layers": 12, "d_model": 1024, "d_ff": 2304, "ple": False, "context": 8192}
    large.write_text(json.dumps(settings))
    words = f"train.init_from={large.parent}", "data=sotu"
    assert (config_of(*words).optim.lr, config_of(*words).model.context) == (0.0001, 2048)
    assert config_of(*words, "optim=muon").optim.lr == 0.0011
    assert config_of(*words, "model.context=8192").model.context == 8192
    with pytest.raises(lm.UserError, match=r"Name one with train\.init_from"):
        config_of("optim=finetune")


def test_new_roles_leave_the_model_as_it_was_on_plain_text(tuning, chats, trained_run):
    job, before = job_of(*tuning, chats), lm.load(trained_run.path)
    tokenizer = load_corpus(job.config).tokenizer
    model, ids = starting_model(job, tokenizer).eval(), before.tokenizer.encode("the cat sees 海")
    assert (tokenizer.roles, tokenizer.encode("the cat sees 海")) == (["user", "assistant"], ids)
    torch.testing.assert_close(model.predict(torch.tensor([ids])).logits()[0, :, :-3], before.logits(ids))


def test_a_plain_model_learns_to_chat(tuning, chats, tmp_path):
    words = (
        "loss.ignore_roles=[user]",
        "optim.lr=0.01",
        "train.steps=40",
        "model.context=32",
    )
    run = train(*tuning, chats, *words)
    model, question = lm.load(run.path), [{"role": "user", "content": "the cat 7"}]
    assert "".join(model.chat(question, temperature=0)) == "likes bread"
    export(run.path, "hf", tmp_path / "hf")
    exported = AutoTokenizer.from_pretrained(tmp_path / "hf").apply_chat_template(question, add_generation_prompt=True)
    assert exported.input_ids == model.tokenizer.chat_prompt([("user", "the cat 7")], "assistant")


def test_without_add_roles_they_are_spelt_out(tuning, chats):
    corpus = load_corpus(config_of(*tuning, chats, "tokenizer.add_roles=false"))
    assert "assistant:\nlikes bread\n\n" in corpus.tokenizer.decode(corpus.train)


@pytest.mark.parametrize("left_out", ["mixture_of_experts", "relu_squared"])  # each replaces the feed-forward
def test_every_built_in_idea_takes_new_speakers_and_keeps_what_it_knew(small, chats, left_out):
    names = {*built_in_ideas()} - {left_out, "counts", "recent"}  # a mix moves all logits for a new token
    # Each job is planned once, since checking a dozen ideas takes longer than training them.
    source = job_of(*small, *(f"ideas.{name}=true" for name in names), "train.steps=3")
    train_here(source)
    job = job_of(*small, f"train.init_from={source.folder.path}", chats, "train.steps=1", "optim.lr=1e-9")
    train_here(job)
    before, after = lm.load(source.folder.path), lm.load(job.folder.path)
    ids = before.tokenizer.encode("the cat sees 海")
    assert after.tokenizer.roles == ["user", "assistant"]
    start = starting_model(job, after.tokenizer).eval()
    torch.testing.assert_close(start.predict(torch.tensor([ids])).logits()[0, :, :-3], before.logits(ids))
