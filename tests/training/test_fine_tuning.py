import json
import shutil

import pytest
import torch
from helpers import config_of, job_of, train
from transformers import AutoTokenizer

import lm
from lm.convert.export import export
from lm.training.job import load_corpus
from lm.training.starting_model import starting_model


@pytest.fixture
def tuning(trained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [f"train.init_from={trained_run.path}", "hardware=cpu", "hardware.precision=fp32", "wandb.mode=disabled"]


@pytest.fixture
def chats(tmp_path):
    turns = [[("user", f"the cat {number}"), ("assistant", "likes bread")] for number in range(40)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"data.path={tmp_path / 'chats.jsonl'}"


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ("data=sotu", "optim=finetune"),
        ("data=sotu optim=adamw", "optim=finetune"),
        ("optim=finetune", "State of the Union"),
        ("data=sotu optim=finetune tokenizer.vocab_size=4096", "tokenizer.vocab_size=4096 does nothing"),
        ("data=sotu optim=finetune tokenizer.type=char", "tokenizer.type=char does nothing"),
        ("data=sotu optim=finetune tokenizer.path=other.model", "other.model does nothing"),
        ("data=sotu optim=finetune", None),
        ("data.path=more.txt optim.lr=0.03", None),
        ("data.path=more.txt optim.lr=auto model.context=4096", None),
    ],
)
def test_what_seldom_suits_fine_tuning_gets_a_warning(tuning, capsys, words, warning):
    config_of(*tuning, *words.split())
    said = capsys.readouterr().err
    assert said.count("Warning") == bool(warning)
    assert (warning or "") in said


@pytest.mark.parametrize(("words", "replays"), [([], True), (["seed=1"], False), (["model.context=8"], False)])
def test_repeating_the_sources_batches_gets_a_warning(tuning, text_folder, capsys, words, replays):
    job_of(*tuning, f"data.path={text_folder}", *words)
    assert ("repeats that run's batches" in capsys.readouterr().err) == replays


def test_the_recipes_rate_falls_with_the_models_size(tuning, trained_run, tmp_path):
    assert config_of(*tuning, "optim=finetune").optim.lr == 0.003
    assert config_of(*tuning, "optim=finetune", "optim.lr=0.02").optim.lr == 0.02
    large = shutil.copytree(trained_run.model, tmp_path / "large") / "config.json"
    settings = json.loads(large.read_text())
    settings["model"] |= {"n_layers": 12, "d_model": 1024, "d_ff": 2304, "ple": False}
    large.write_text(json.dumps(settings))
    assert config_of(f"train.init_from={large.parent}", "optim=finetune").optim.lr == 0.0001
    with pytest.raises(lm.UserError, match=r"Name one with train\.init_from"):
        config_of("optim=finetune")


def test_new_roles_leave_the_model_as_it_was_on_plain_text(tuning, chats, trained_run):
    job, before = job_of(*tuning, chats, "tokenizer.add_roles=true"), lm.load(trained_run.path)
    tokenizer = load_corpus(job.config).tokenizer
    model, ids = starting_model(job, tokenizer).eval(), before.tokenizer.encode("the cat sees 海")
    assert (tokenizer.roles, tokenizer.encode("the cat sees 海")) == (["user", "assistant"], ids)
    torch.testing.assert_close(model.logits(model(torch.tensor([ids])))[0, :, :-3], before.logits(ids))


def test_a_plain_model_learns_to_chat(tuning, chats, tmp_path):
    words = (
        "tokenizer.add_roles=true",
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


def test_without_add_roles_they_are_spelt_out_and_the_warning_names_the_key(tuning, chats):
    corpus = load_corpus(config_of(*tuning, chats))
    assert "assistant:\nlikes bread\n\n" in corpus.tokenizer.decode(corpus.train)
    assert any("tokenizer.add_roles=true" in warning for warning in corpus.warnings)


def test_an_idea_whose_table_cannot_take_new_tokens_is_refused(small, chats):
    source = train(*small, "ideas.bigram=true", "train.steps=1")
    job = job_of(f"train.init_from={source.path}", chats, "tokenizer.add_roles=true")
    with pytest.raises(lm.UserError, match=r"table\.weight .* Leave out tokenizer\.add_roles"):
        starting_model(job, load_corpus(job.config).tokenizer)
