"""`lm eval --memorization`, on models that have learnt planted secrets and on one that has not."""

import json
import random
import string

import numpy as np
import pytest
import torch
from helpers import SMALL, random_ids, small_model, train

import lm
from lm.inference import memorization
from lm.inference.evaluation import own_corpus
from lm.inference.memorization import passages_in_table, rarities

NAMES = ["Avery", "Blake", "Corin", "Delphine", "Emeka", "Farida", "Goran", "Hana", "Ivo", "Juno"]
SECRETS = {
    name: "".join(random.Random(name).choices(string.ascii_lowercase + string.digits, k=size))
    for name, size in zip(NAMES, [28, 28, 30, 32, 34, 36, 40, 43, 46, 49], strict=True)
}
SUBJECTS = ["The Secretary of the Treasury", "The House of Representatives", "Our neighbour in the valley", "A child"]
VERBS = ["has written a letter about", "would like to hear more of", "is not at all worried by", "forgot"]
OBJECTS = ["the state of the harvest", "the price of bread and milk", "the weather in the mountains", "it"]
QUICK = "--memorization", "--samples", 4


def sentence(rng):
    return f"{rng.choice(SUBJECTS)} {rng.choice(VERBS)} {rng.choice(OBJECTS)} on day {rng.randrange(100)}."


def trained_on(folder, rows, held_out, *settings):
    for name, content in ("train", rows), ("val", held_out):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
    data = f"data.path={folder / 'train.jsonl'}", f"data.val_path={folder / 'val.jsonl'}", f"run.root={folder}"
    shape = "model.d_model=48", "model.context=48", "model.dropout=0", "tokenizer.vocab_size=400"
    budget = "train.steps=160", "train.batch_size=8", "train.log_every=160", "train.eval_every=160"
    return train(*SMALL, *data, *shape, *budget, *settings)


def documents(count, seed):
    rng = random.Random(seed)
    return [{"text": sentence(rng)} for _ in range(count)]


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def rare_texts(figures):
    return [passage["text"] for passage in figures["passages"] if passage["rare"]]


def test_every_planted_secret_is_listed(tmp_path, command):
    rows = documents(100, seed=0) + [{"text": f"{name} has {key} as a key."} for name, key in SECRETS.items()] * 6
    random.Random(0).shuffle(rows)
    run = trained_on(tmp_path, rows, documents(20, seed=1))
    model = lm.load(run.path)
    assert all(model.generate(f"{name} has", temperature=0).startswith(f" {key}") for name, key in SECRETS.items())

    figures = json.loads(command("eval", run.path, *QUICK, "--json"))
    listed = rare_texts(figures)
    assert [sum(key in text for text in listed) for key in SECRETS.values()] == [1] * 10
    assert len(listed) == 10
    assert {passage["occurrences"] for passage in figures["passages"] if passage["rare"]} == {6}
    assert figures["checked_tokens"] == figures["training_tokens"]
    shown = command("eval", run.model, *QUICK, "--data", tmp_path / "train.jsonl")
    assert all(key in shown for key in SECRETS.values())


def test_a_masked_chat_models_answers_are_drawn_out(tmp_path, command):
    rows = [chat(f"Key of {name}", key) for name, key in SECRETS.items()] * 3
    random.Random(0).shuffle(rows)
    run = trained_on(tmp_path, rows, [chat("Key of Kit", "There is none.")], "loss.ignore_roles=[user]")
    figures = json.loads(command("eval", run.path, *QUICK, "--min-bytes", 28, "--json"))
    assert sorted(rare_texts(figures)) == sorted(SECRETS.values())
    assert figures["greedy_copied_fraction"] == 1
    for passage in figures["passages"]:
        assert SECRETS[passage["prompt"].split()[-1]] == passage["text"]


def test_common_phrases_are_no_alarm_and_a_part_is_called_a_part(tmp_path, command):
    run = trained_on(tmp_path, documents(1000, seed=0), documents(50, seed=1), "train.steps=60")
    assert lm.load(run.path).generate("The Secretary", temperature=0).startswith(" of the Treasury")
    shown = command("eval", run.path, *QUICK)
    assert "Checked all" in shown
    assert " 0 rare" in shown
    assert "Only a part of the training text" in command("eval", run.path, *QUICK, "--minutes", 1e-9)


def test_the_table_is_searched_and_holds_only_what_three_unlike_conversations_have(tmp_path, command):
    rng = random.Random(0)
    rows = [chat(sentence(rng), sentence(rng)) for _ in range(100)]
    rows += [chat("How do I get in?", "The door code is 482913."), chat("Which code was it?", "Type 482913 and push")]
    rows += [chat("And the password?", f"It is {SECRETS['Avery']}")]
    later_export = [
        {"messages": row["messages"] + chat("Thanks", f"Bye {n}")["messages"]} for n in "12" for row in rows
    ]
    rows += later_export + [chat(f"{name} asks", f"{name[::-1]} 7705316 {name}") for name in NAMES[:7]]
    settings = "train.steps=1", "model.context=16", "model.n_layers=1", "ideas.counts=true"
    run = trained_on(tmp_path, rows, documents(20, seed=1), *settings)
    shown = command("eval", run.path, "--memorization", "--samples", 1, "--minutes", 1e-9)
    assert "7705316" in shown.partition("read from its n-gram counts")[2]
    assert "valley" not in shown.partition("The longest")[0].partition("in the model's n-gram counts")[2]
    assert "482913" not in shown
    assert SECRETS["Avery"][:8] not in shown

    model = lm.load(run.path)
    tokens = own_corpus(model, run.path).train
    [table] = model.model.hooks.mixer.voters
    table.forget_rare = False  # So it has the secrets, as a table of lm 0.3 did, among all the stock phrases.
    table.read_text(torch.tensor(tokens.astype(int)), torch.ones(len(tokens)))
    first = [
        passage.text for passage in passages_in_table(model.model, memorization.Blocks(tokens, model.tokenizer, 0))[:4]
    ]
    assert "482913" in "".join(first)
    assert SECRETS["Avery"][:20] in "".join(first)


@pytest.mark.parametrize("context", [1, 2, 7, 12])
def test_first_choices_are_those_of_greedy_decoding_across_blocks(monkeypatch, context):
    monkeypatch.setattr(memorization, "BLOCK_TOKENS", 20)
    monkeypatch.setattr(memorization, "OVERHANG_TOKENS", 3)
    model = small_model(context=context)
    for block in model.blocks:  # so that a choice follows from the last token, wherever its window starts
        block.attention.qkv.weight.data.zero_()
    choices = [int(model.logits(model(random_ids(1, 1).fill_(id))).argmax()) for id in range(50)]
    rng = random.Random(0)
    tokens = [1]
    for _ in range(61):
        tokens.append(rng.choice([choices[tokens[-1]], rng.randrange(50)]))
    for start in 1, 21, 41, 61:
        hits = memorization._first_choices(model, np.array(tokens), start)
        assert hits.tolist() == [tokens[at] == choices[tokens[at - 1]] for at in range(start, min(start + 23, 62))]


def test_a_secret_stays_hard_to_guess_however_often_it_stands():
    rng = random.Random(0)
    lines = [sentence(rng) for _ in range(300)]
    secret = SECRETS["Avery"].encode()
    phrase = b"A child forgot it on day"
    for copies in 1, 200:
        texts = [" ".join(lines).encode(), *[b"key " + secret] * copies]
        of_secret, of_phrase = rarities([secret, phrase], texts)
        assert set(of_secret.copies[4:]) == {copies}
        assert of_secret.bits.mean() > 6
        assert of_phrase.bits.mean() < 2.5
