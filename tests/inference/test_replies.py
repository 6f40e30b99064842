"""The measures of replies, and the ways to better ones, on made-up chats with a known answer."""

import json
import math
import random
import shutil

import numpy as np
import pytest
from helpers import SMALL, small_model, train
from scipy import stats
from wandb_files import read_offline_runs

import lm
from lm.cli import main
from lm.inference import replies
from lm.inference.evaluation import own_corpus
from lm.inference.generation import repeated_share
from lm.inference.language_model import LanguageModel
from lm.inference.scoring import log_likelihoods

THINGS = ["ant", "bee", "cow", "dog", "elk", "fox", "gnu", "hen", "jay", "koi", "owl", "pig"]
PLACES = ["attic", "barn", "cave", "den", "east", "farm", "garden", "hill", "isle", "jungle", "lake", "moor"]
SIZES = "train.steps=120", "train.batch_size=16", "train.log_every=120", "model.n_layers=1", "model.dropout=0"


def trained_on_chats(folder, is_shuffled, *settings):
    rng = random.Random(0)
    with (folder / "chats.jsonl").open("w") as file:
        for number in range(600):
            asked = rng.randrange(len(THINGS))
            answer = PLACES[rng.randrange(len(PLACES)) if is_shuffled else asked]
            turns = {"user": f"{number} {THINGS[asked]}", "assistant": answer}
            print(json.dumps({"messages": [{"role": r, "content": text} for r, text in turns.items()]}), file=file)
    data = f"data.path={folder / 'chats.jsonl'}", f"run.root={folder}", "data.val_fraction=0.2"
    return train(*SMALL, *SIZES, *data, "tokenizer.vocab_size=380", *settings)


@pytest.fixture(scope="module")
def listening(tmp_path_factory):
    return trained_on_chats(tmp_path_factory.mktemp("listening"), False, "wandb.mode=offline", "wandb.samples=true")


def judged(run, capsys):
    capsys.readouterr()
    main(["eval", str(run.path), "--replies", "--json"])
    return json.loads(capsys.readouterr().out)


def test_a_model_that_listens_picks_the_real_reply(listening, capsys):
    figures = judged(listening, capsys)
    assert figures["reply_choice"] > 0.95
    assert figures["reply_choice_reference"] == pytest.approx(0.1)
    # The question tells which of twelve places it is.
    assert figures["context_gain"] == pytest.approx(math.log2(12) / figures["length_reference"], rel=0.3)
    assert figures["speaker_fit"] > 0.95
    assert figures["speaker_fit_reference"] == 0.5
    assert figures["length"] == pytest.approx(figures["length_reference"], rel=0.15)
    assert figures["repeated"] == figures["copied"] == 0
    report = lm.report(listening.path.parent, score="reply_choice")
    assert list(report.runs.reply_choice) == pytest.approx([figures["reply_choice"]])


def test_a_model_of_shuffled_replies_is_at_chance(tmp_path, capsys):
    figures = judged(trained_on_chats(tmp_path, True), capsys)
    low, high = figures["reply_choice_interval"]
    assert low < 0.1 < high < 0.25
    assert abs(figures["context_gain"]) < 0.1


def test_the_replies_are_shown_and_go_to_wandb_on_request(listening, capsys):
    main(["eval", str(listening.path), "--replies", "--limit", "20"])
    shown = capsys.readouterr().out
    assert shown.count("Real:") == shown.count("Model:") == 5
    assert "On 20 replies" in shown
    with pytest.raises(SystemExit):
        main(["eval", str(listening.path), "--replies", "--limit", "5"])
    assert "10 or more" in capsys.readouterr().err
    [logged] = read_offline_runs(listening.path)
    assert "It picks the real reply" in str(logged.history[-1]["sample"])


def test_the_examples_are_the_same_under_another_tokenizer(listening, tmp_path):
    def examples(run):
        model = lm.load(run.path)
        real = replies.Replies(model, own_corpus(model, str(run.path)), 30).real
        return [(own.previous, [real[at].text for at in row]) for own, row in replies._with_others(real, "text", 10)]

    found = examples(listening)
    assert found == examples(trained_on_chats(tmp_path, False, "train.steps=1", "tokenizer.type=char"))
    assert all(len(set(texts)) == 10 for _, texts in found)


def test_a_model_without_chats_or_without_its_run_is_refused(trained_run, listening, tmp_path, capsys):
    moved = shutil.copytree(listening.model, tmp_path / "moved")
    for path, cure in (trained_run.path, "Train on chats"), (moved, "own validation text"):
        with pytest.raises(SystemExit, match="1"):
            main(["eval", str(path), "--replies"])
        assert cure in capsys.readouterr().err


@pytest.mark.parametrize("cacheable", [True, False])
@pytest.mark.parametrize("prompt", [[], [3, 4], list(range(1, 30))])
def test_likelihoods_are_those_of_reading_each_text_whole(prompt, cacheable):
    model = small_model()
    model.additions.cacheable = cacheable
    turns = [([5], [6, 7, 8]), ([9, 10], [11]), ([5], [])]
    expected = []
    for opening, text in turns:
        ids = prompt[-8:] + opening + text
        odds = LanguageModel(model, None).logits(ids).log_softmax(1)
        expected.append(sum(float(odds[at - 1, ids[at]]) for at in range(len(ids) - len(text), len(ids))))
    assert log_likelihoods(model, prompt, turns) == pytest.approx(expected, abs=1e-4)


def test_the_interval_is_that_of_the_means_of_blocks():
    values = np.random.default_rng(0).normal(size=100)
    expected = stats.ttest_1samp(values.reshape(20, 5).mean(1), 0).confidence_interval()
    assert replies.Figure.of(values, [0])[1:3] == pytest.approx(expected)


def test_a_loop_and_an_echo_are_repeats():
    phrase = b"the public interest, "
    assert repeated_share(phrase) == repeated_share(b"") == 0
    assert repeated_share(phrase * 2) == pytest.approx(6 / 27)
    assert repeated_share(phrase, before=phrase) == 1


def test_best_of_keeps_the_reply_that_the_question_explains(listening):
    model = lm.load(listening.path)

    def right(**options):
        chats = ([{"role": "user", "content": f"7 {thing}"}] for thing in THINGS)
        found = ("".join(model.chat(chat, seed=100 * n, temperature=2.2, **options)) for n, chat in enumerate(chats))
        return sum(text.startswith(place) for text, place in zip(found, PLACES, strict=True))

    assert right(best_of=12, max_new_tokens=4) >= 11 > 8 >= right(max_new_tokens=4)
    assert len(model.generate(["7 ant", "8 bee"], best_of=2)) == 2
    for prompt, count in ("a", 0), ("a", 33), ("a", 2.5), ("a", None), ([1], 2):
        with pytest.raises(lm.UserError, match="best_of"):
            model.generate(prompt, best_of=count)


def test_best_of_says_that_it_cannot_help_greedy_decoding(listening, capsys):
    model = lm.load(listening.path)
    assert model.generate("7 ant", temperature=0, best_of=3) == model.generate("7 ant", temperature=0)
    assert "best_of does nothing" in capsys.readouterr().err


def test_arms_that_mask_different_speakers_get_no_verdict_on_replies(small, tmp_path):
    with (tmp_path / "long.log").open("w") as file:
        for day in range(56):
            for speaker in "Ann", "Bob", "Ann":
                print(f"2024-{1 + day // 28:02}-{1 + day % 28:02} 10:00:00 <{speaker}> {day} {speaker[0]}", file=file)
    settings = "data.path=long.log", "data.val_fraction=0.4", "loss.ignore_roles=[],[Ann]", "seed=0,1"
    results = lm.sweep(*small, *settings, "ablation.score=reply_choice")
    assert "judged on different replies" in results.effects.note[0]
    assert results.winner is None


def test_a_long_reply_has_all_its_bytes_under_any_tokenizer(small, tmp_path):
    chats = (
        [{"role": "user", "content": str(n)}, {"role": "assistant", "content": f"{n:03} " * 80}] for n in range(30)
    )
    (tmp_path / "long.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    run = train(*small, "data.path=long.jsonl", "data.val_fraction=0.3", "tokenizer.type=char", "train.steps=1")
    model = lm.load(run.path)
    assert min(len(reply.text) for reply in replies.Replies(model, own_corpus(model, str(run.path))).real) > 300


def test_a_model_of_a_log_addresses_whoever_asked(tmp_path):
    rng = random.Random(0)
    with (tmp_path / "help.log").open("w") as file:
        for number in range(300):
            asker, thing = rng.choice(["Orsolya", "Tevin", "Juno"]), rng.choice(THINGS)
            for speaker, text in (asker, f"{thing} {number}?"), ("Helper", f"{asker}: the {thing} is out, sorry"):
                print(f"2024-{1 + number // 28:02}-{1 + number % 28:02} 10:00:00 <{speaker}> {text}", file=file)
    run = train(*SMALL, *SIZES, f"data.path={tmp_path / 'help.log'}", f"run.root={tmp_path}", "train.steps=60")
    model = lm.load(run.path)
    for name, called in ("Tevin", "Tevin"), ("Zofia Nowak", "Zofia"):
        chat = [
            {"role": "user", "name": "Juno", "content": "owl 1?"},
            {"role": "user", "name": name, "content": "ant 2?"},
        ]
        assert "".join(model.chat(chat, temperature=0)).startswith(f"{called}: the ")


def test_a_model_that_read_names_as_text_is_scored_and_continued_so(small, tmp_path, capsys):
    for name in "ann", "bob":
        lines = (f"[10:{n:02}] <{name}{n % 2}> {name}{1 - n % 2}: walk {n}\n" for n in range(60))
        (tmp_path / f"{name}.log").write_text("".join(lines))
    parent = train(*small, "data.path=ann.log", "data.mentions=false", "train.steps=1")
    capsys.readouterr()
    main(["eval", str(parent.path), "--data", "bob.log", "--json"])
    assert json.loads(capsys.readouterr().out)["bytes"] == sum(len(f"bob0: walk {n}") for n in range(60))
    child = train(*small, "data.path=bob.log", f"train.init_from={parent.path}", "data.mentions=true", "train.steps=1")
    assert "read speakers' names as text" in capsys.readouterr().err
    assert not lm.load(child.path).tokenizer.reads_mentions


def test_a_text_that_is_no_log_is_scored_without_a_word_on_names(trained_run, text_folder, capsys):
    main(["eval", str(trained_run.path), "--data", str(text_folder)])
    assert "mentions" not in capsys.readouterr().err


def test_samples_lean_less_on_recent_text_and_scores_do_not_change(small):
    model = lm.load(train(*small, "ideas.recent=true", "model.memory=128").path)
    model.model.hooks.mixer.gate.zero_()[-1] = 2  # it trusts recent text
    ids = model.tokenizer.encode("the cat sees rain 1. a dog likes bread 2. my neighbour")
    logits = model.logits(ids)

    def repeats(**options):
        rows = model.generate([ids] * 4, seed=0, max_new_tokens=40, stop_tokens=[], **options)
        return np.mean([repeated_share(model.tokenizer.spell(row), model.tokenizer.spell(ids)) for row in rows])

    assert repeats() < 0.05 < 0.2 < repeats(copying=1, phrase_penalty=0)
    assert model.generate(ids, temperature=0)[0] == logits[-1].argmax()
    assert model.logits(ids).equal(logits)
