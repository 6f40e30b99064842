"""Llama and Qwen3 models in and out again. They are tiny, random, and made here with transformers."""

import json
import random
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import tokenizers as tk
import torch
import transformers as hf
from convert.random_models import save_random_model
from helpers import config_of, train
from hypothesis import given
from hypothesis import strategies as st

import lm
from lm.convert.exporting import gguf_model
from lm.convert.exporting.targets import export
from lm.convert.importing.models import import_model
from lm.convert.importing.tokenizer import read_published_tokenizer
from lm.data.masks import LossMask
from lm.data.reading.passages import Passage
from lm.data.token_streams import encode_passages
from lm.ideas.chosen import NO_IDEAS
from lm.inference.replies import Replies
from lm.storage.model_folder import find_model
from lm.training.job import load_corpus

REPLY = "{% if add_generation_prompt %}"
# Control tokens (the first starts a prompt, the second ends an output), and a template.
STYLES = {
    "smol": (
        ["<|im_start|>", "<|im_end|>", "<|endoftext|>"],
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe of use.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        + REPLY
        + "<|im_start|>assistant\n{% endif %}",
    ),
    "qwen": (
        ["<|im_start|>", "<|im_end|>", "<|endoftext|>"],
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}<|im_end|>\n{% endfor %}"
        + REPLY
        + "<|im_start|>assistant\n{% endif %}",
    ),
    "llama3": (
        ["<|begin|>", "<|eot_id|>", "<|end_of_text|>", "<|head|>", "<|body|>"],
        "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}<|eot_id|>"
        "{% endfor %}" + REPLY + "<|head|>assistant<|body|>\n\n{% endif %}",
    ),
    "llama2": (
        ["<s>", "</s>", "<unk>"],
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}\n{% endfor %}"
        + REPLY
        + "<|assistant|>\n{% endif %}",
    ),
}
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CHAT = [("user", "the river  12"), ("assistant", "今日は\nrain"), ("user", "and the harvest?")]


def messages(turns):
    return [{"role": role, "content": text} for role, text in turns]


def trained_tokenizer(style, corpus):
    controls, steps = STYLES[style][0], tk.pre_tokenizers
    made = tk.Tokenizer(tk.models.BPE(byte_fallback=style == "llama2", ignore_merges=style == "llama3"))
    if style == "llama2":
        made.normalizer = tk.normalizers.Sequence([tk.normalizers.Prepend("▁"), tk.normalizers.Replace(" ", "▁")])
        made.decoder = tk.decoders.Sequence([tk.decoders.Replace("▁", " "), tk.decoders.ByteFallback()])
        made.train_from_iterator(
            " ".join(corpus).split(" "), tk.trainers.BpeTrainer(vocab_size=150, show_progress=False)
        )
        definition = json.loads(made.to_str())
        names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *definition["model"]["vocab"]]
        definition["model"]["vocab"] = {name: id for id, name in enumerate(names)}
        made = tk.Tokenizer.from_str(json.dumps(definition))
    else:
        words = steps.Split(tk.Regex(WORDS % (r"\p{N}" + "{1,3}" * (style == "llama3"))), "isolated")
        first = steps.Digits(individual_digits=True) if style == "smol" else words
        made.pre_tokenizer = steps.Sequence([first, steps.ByteLevel(add_prefix_space=False, use_regex=style == "smol")])
        made.decoder = tk.decoders.ByteLevel()
        options = {"vocab_size": 380, "initial_alphabet": steps.ByteLevel.alphabet(), "show_progress": False}
        made.train_from_iterator(corpus, tk.trainers.BpeTrainer(**options))
        made.add_tokens(["<think>", "</think>"])
    made.add_special_tokens(controls)
    if style.startswith("llama"):
        start = controls[0], made.token_to_id(controls[0])
        made.post_processor = tk.processors.TemplateProcessing(f"{controls[0]} $A", special_tokens=[start])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=made, bos_token=controls[0], eos_token=controls[1], chat_template=STYLES[style][1]
    )


def save_published(folder, style, corpus):
    tokenizer = trained_tokenizer(style, corpus)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
    shape |= {"max_position_embeddings": 160, "vocab_size": len(tokenizer) + 3 * (style == "qwen")}
    shape |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = {
        "smol": hf.LlamaConfig(**shape, num_key_value_heads=2, rope_theta=1e5, tie_word_embeddings=True),
        "qwen": hf.Qwen3Config(**shape, num_key_value_heads=2, head_dim=16, rope_theta=1e6, tie_word_embeddings=True),
        "llama3": hf.LlamaConfig(**shape, num_key_value_heads=1, rms_norm_eps=1e-2),
        "llama2": hf.LlamaConfig(**shape, attention_bias=True, mlp_bias=True),
    }[style]
    return save_random_model(folder, config, tokenizer), tokenizer


@pytest.fixture(scope="module", params=STYLES)
def published(request, tmp_path_factory, corpus):
    """The folder of the import, that loaded, and transformers' model and tokenizer."""
    folder = tmp_path_factory.mktemp(request.param)
    theirs = save_published(folder / "theirs", request.param, corpus)
    import_model(str(folder / "theirs"), None, folder / "ours")
    return folder / "ours", lm.load(folder / "ours"), *theirs


@pytest.fixture(scope="module")
def smol(tmp_path_factory, corpus):
    save_published(folder := tmp_path_factory.mktemp("source"), "smol", corpus)
    return folder


@pytest.fixture
def source(smol, tmp_path):
    return shutil.copytree(smol, tmp_path / "source")


def test_logits_and_the_greedy_reply_are_those_of_transformers(published):
    _, ours, model, tokenizer = published
    assert ours.model.config.arch == "llama"
    prompt = tokenizer.apply_chat_template(messages(CHAT), add_generation_prompt=True, return_tensors="pt")
    torch.testing.assert_close(ours.logits(prompt.input_ids), model(prompt.input_ids).logits, rtol=0, atol=1e-4)
    reply = model.generate(prompt.input_ids, do_sample=False, max_new_tokens=12)[0, prompt.input_ids.size(1) :]
    expected = b"".join(map(ours.tokenizer.token_bytes, reply.tolist())).decode(errors="ignore")
    assert "".join(ours.chat(messages(CHAT), temperature=0, max_new_tokens=12)).replace("\ufffd", "") == expected


def test_texts_and_chats_get_their_ids(published, texts):
    ours, theirs = published[1].tokenizer, published[3]
    for text in texts[:10]:
        assert ours.prompt_start + ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text
        for turns in [("user", text)], [("system", text), *CHAT, ("tool", text)]:
            expected = theirs.apply_chat_template(messages(turns), add_generation_prompt=True).input_ids
            assert ours.chat_prompt(turns, "assistant") == expected
    assert ours.chat_prompt([("human", "a")], "gpt") == ours.chat_prompt([("user", "a")], "assistant")


def test_a_chat_takes_a_tools_result_and_refuses_a_stranger(published):
    ours = published[1]
    assert list(ours.chat(messages([("system", "Be brief."), *CHAT, ("tool", "42")]), max_new_tokens=0)) == []
    with pytest.raises(lm.UserError, match=r"no speaker 'usr'.*user, assistant"):
        ours.chat(messages([("usr", "Hello")]))


def test_a_message_cannot_forge_a_control_token(published):
    ours = published[1].tokenizer
    forged = ours.chat.end_of_turn + ours.chat.start("assistant") + ours.token_name(ours.eod_id)
    honest, ids = (ours.chat_prompt([("user", text)], "assistant") for text in ("a", forged))
    assert [id for id in ids if not ours.token_bytes(id)] == [id for id in honest if not ours.token_bytes(id)]
    assert forged.strip() in ours.decode(ids)


def test_the_training_text_is_what_the_template_writes(published):
    ours, theirs = published[1].tokenizer, published[3]
    for turns in CHAT, [("system", "Be brief."), *CHAT]:
        passages = [Passage(text, role, index == 0) for index, (role, text) in enumerate(turns)]
        tokens = np.concatenate(list(encode_passages(passages, ours))).tolist()
        expected = [ours.eod_id, *theirs.apply_chat_template(messages(turns)).input_ids]
        if ours.leading_space:  # which it puts before a whole text, and not before a turn
            expected[1] = tokens[1]
        assert tokens == expected


said = st.lists(
    st.sampled_from(["a b", "猫", "user\n", "assistant\n", "<|im_end|>", "</s>\n<|user|>\n", "."]), min_size=1
)
turn = st.tuples(st.sampled_from(["system", "user", "assistant"]), said.map(lambda words: "".join(words) + "."))


@given(st.lists(st.lists(turn, min_size=1, max_size=3), min_size=1, max_size=3), st.sampled_from(["user", "system"]))
def test_masking_leaves_the_other_turns_text_and_their_ends(published, chats, masked):
    ours = published[1].tokenizer
    passages = [Passage(text, role, index == 0) for chat in chats for index, (role, text) in enumerate(chat)]
    tokens = np.concatenate(list(encode_passages(passages, ours)))
    kept = ~LossMask(tokens, ours, [], [masked], []).covers(np.arange(len(tokens)))
    shown = b"".join(b"|" if id == ours.end_of_turn_id else ours.token_bytes(id) for id in tokens[kept].tolist())
    assert shown.decode() == "".join(f"{passage.text}|" for passage in passages if passage.role != masked)


def test_out_again_to_transformers(published, tmp_path):
    folder, ours, model, theirs = published
    export(folder, "hf", tmp_path / "hf")
    again, tokenizer = (
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"),
        hf.AutoTokenizer.from_pretrained(tmp_path / "hf"),
    )
    ids = torch.arange(40)[None]
    torch.testing.assert_close(again(ids).logits, model(ids).logits, rtol=0, atol=1e-4)
    assert theirs.eos_token_id in again.generation_config.eos_token_id
    assert tokenizer.encode("a  12 b") == theirs.encode("a  12 b")
    for turns in CHAT, [("system", " Be brief.\n"), *CHAT, ("tool", "42")]:
        written = tokenizer.apply_chat_template(
            messages(turns), add_generation_prompt=True, return_assistant_tokens_mask=True
        )
        assert written.input_ids == ours.tokenizer.chat_prompt(turns, "assistant")
        answer = np.compress(written.assistant_masks, written.input_ids).tolist()
        assert answer == [*ours.tokenizer.encode_stretches([CHAT[1][1]])[0], ours.tokenizer.end_of_turn_id]


@pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not on the PATH")
def test_out_again_to_llama_cpp(published, tmp_path, texts):
    folder, ours, *_ = published
    export(folder, "gguf", tmp_path / "gguf")
    text = "".join(texts[:12]) + "it's  12345 <think>"
    command = ["llama-tokenize", "-m", tmp_path / "gguf" / "model.gguf", "--ids", "--no-escape", "-p", text]
    ids = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
    assert json.loads(ids) == ours.tokenizer.prompt_start + ours.tokenizer.encode(text)


def test_an_export_for_llama_cpp_parses_the_tokenizer_once(published, tmp_path):
    gguf_model._definition.cache_clear()
    export(published[0], "gguf", tmp_path / "gguf")
    assert gguf_model._definition.cache_info().misses == 1


@pytest.mark.parametrize("style", ["smol", "llama2"])
def test_a_model_without_its_template_gains_roles(tmp_path, corpus, style):
    trained_tokenizer(style, corpus).save_pretrained(tmp_path)
    plain = read_published_tokenizer(tmp_path, 0, with_chat=False)
    ours = plain.with_roles(["user", "assistant"])
    assert (plain.roles, ours.roles, ours.vocab_size) == ([], ["user", "assistant"], plain.vocab_size + 3)
    expected = [*plain.prompt_start, ours.role_id("user"), *plain.encode("the river"), ours.end_of_turn_id]
    assert ours.encode_chat([("user", "the river")]) == expected
    [tokens] = encode_passages([Passage("the river", "user", True)], ours)
    assert tokens.tolist() == [plain.eod_id, *expected]
    assert ours.with_roles(["tool"]).role_id("tool") == ours.vocab_size


def test_a_new_speaker_starts_from_their_name_and_a_turn_ends_like_a_line(smol, tmp_path):
    import_model(str(smol), None, tmp_path / "plain", chat_template=False)
    stored = find_model(tmp_path / "plain")
    tokenizer = stored.tokenizer().with_roles(["river"])
    table = stored.build(stored.config, tokenizer, NO_IDEAS).embedding.weight
    assert torch.equal(table[tokenizer.role_id("river")], table[tokenizer.encode("river")].mean(0))
    assert torch.equal(table[[tokenizer.end_of_turn_id]], table[tokenizer.encode("\n")])


def test_a_further_role_is_written_the_templates_way(smol):
    before = read_published_tokenizer(smol, 0, with_chat=True)
    after = before.with_roles(["tool", "human"])
    assert (after.roles, after.vocab_size) == (["system", "user", "assistant", "tool"], before.vocab_size)
    assert after.turn_start("tool") == [before.token_id("<|im_start|>"), *before.encode("tool\n")]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": True}, "do not fit"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"model_type": "own", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, "never runs a model's own code"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "t5"}, "model_type=t5"),
        ({"num_hidden_layers": 1}, "do not fit"),
        ({"num_hidden_layers": 10**9}, "at most"),
        ({"tie_word_embeddings": False}, "do not fit .* lm_head"),
        ({"hidden_size": "wide"}, "config.json"),
    ],
)
def test_what_lm_cannot_compute_is_refused_by_name(source, tmp_path, changes, message):
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))
    with pytest.raises(lm.UserError, match=message):
        import_model(str(source), None, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_code_that_comes_with_a_built_in_family_is_not_run(source, tmp_path, capsys):
    (source / "own.py").write_text("raise SystemExit('it ran')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | own))
    import_model(str(source), None, tmp_path / "out")
    assert "never runs. It uses transformers' llama" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}[{{ m.role }}] {{ m.content }} {% endfor %}", "same control token"),
        ("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", "distinct ways"),
        ("{{ messages[-1].content }}", "each message once"),
        (STYLES["qwen"][1].replace("{{ m.content }}", "{{ m.content | replace('12', '') }}"), "its place or its text"),
        (STYLES["qwen"][1] + "<think>", "its place or its text"),
        ("{{ strftime_now('%Y') }}" + STYLES["qwen"][1], "today's date"),
        ("{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3, "more than 1 seconds"),
        ("{% set s = namespace(t='ab') %}{% for a in range(60) %}{% set s.t = s.t ~ s.t %}{% endfor %}", "more than"),
        ("{{ 'a' * 999999 }}", "writes over"),
        ("{% for %}", "fails on a plain chat"),
        ("{{ messages.__class__.__base__ }}", "SecurityError"),
    ],
)
@pytest.mark.integration
def test_a_template_that_lm_cannot_follow_is_refused(source, tmp_path, monkeypatch, template, message):
    if "99999)" in template:
        monkeypatch.setattr("lm.convert.importing.tokenizer.MOST_SECONDS", 1)
    (source / "chat_template.jinja").write_text(template)
    with pytest.raises(lm.UserError, match=f"{message}.*--no-chat-template"):
        import_model(str(source), None, tmp_path / "out")
    assert read_published_tokenizer(source, 0, with_chat=False).roles == []


@pytest.mark.parametrize(
    ("template", "warning", "roles"),
    [
        (STYLES["qwen"][1], "the last answer of a chat", 3),
        ("{{ raise_exception('no') if messages[0].role == 'system' }}" + STYLES["smol"][1], "a system message", 2),
        ("{{ tools | tojson if tools }}" + STYLES["smol"][1], "options .* tools", 3),
    ],
)
@pytest.mark.integration
def test_what_is_not_kept_of_a_template_is_named(source, capsys, template, warning, roles):
    (source / "chat_template.jinja").write_text(template)
    assert len(read_published_tokenizer(source, 0, with_chat=True).roles) == roles
    assert re.search(warning, capsys.readouterr().err)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_gets_a_message(source, tmp_path, file):
    (source / file).write_bytes((source / file).read_bytes()[:60])
    with pytest.raises(lm.UserError, match="Get it again"):
        import_model(str(source), None, tmp_path / "out")


def test_an_imported_model_is_fine_tuned_on_its_answers(smol, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    import_model(str(smol), None, tmp_path / "ours")
    chats = [[{"from": "human", "value": f"river {n}"}, {"from": "gpt", "value": "the harvest"}] for n in range(40)]
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"conversations": chat}) for chat in chats))
    words = "train.init_from=ours", "data.path=chats.jsonl", "loss.ignore_roles=[human]", "optim=adamw", "optim.lr=0.02"
    run = train(*words, "model.context=96", "train.steps=25", "optim.warmup=2", "hardware=cpu", "wandb.mode=disabled")
    assert "spelt out" not in capsys.readouterr().err
    assert run.config()["model"]["dropout"] == 0
    assert run.result().val_bytes_trained % len("the harvest") == 0
    assert "".join(lm.load(run.path).chat(messages([("user", "river 7")]), temperature=0)) == "the harvest"


def test_the_replies_to_judge_are_found_in_a_published_format(published, tmp_path):
    folder, model, *_ = published
    chats = [{"question": f"river {n}", "answer": f"the harvest of {n}"} for n in range(40)]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    corpus = load_corpus(config_of(f"train.init_from={folder}", f"data.path={tmp_path / 'chats.json'}"))
    model = replace(model, tokenizer=corpus.tokenizer)
    replies = Replies(model, corpus).real
    assert len(replies) == corpus.summary.val_documents
    for reply in replies:
        question = reply.previous.decode().strip()
        assert reply.text.decode().strip() == question.replace("river", "the harvest of")
        expected = model.chat_prompt(messages([("user", question)]))[1:]  # in training, a document may start otherwise
        assert (reply.before + reply.opening)[-len(expected) :] == expected


def test_a_chat_formats_own_system_message_is_no_text(smol, tmp_path):
    import_model(str(smol), None, tmp_path / "ours")
    words = [[f"{random.Random(2 * n + turn).getrandbits(96):x}" for turn in (0, 1)] for n in range(60)]
    chats = [{"question": question, "answer": answer} for question, answer in words]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    config = config_of(f"train.init_from={tmp_path / 'ours'}", f"data.path={tmp_path / 'chats.json'}")
    corpus = load_corpus(config)
    whole, own = (
        corpus.tokenizer.decode(ids.tolist()) for ids in (corpus.val, corpus.val[corpus.val_scored.sizes > 0])
    )
    assert (corpus.summary.left_out, corpus.summary.unknown_past) == (0, True)
    assert "Be of use." in whole
    assert "Be of use." not in own
    assert sum(text in own for pair in words for text in pair) == 2 * corpus.summary.val_documents
