import json
import shutil
import subprocess

import gguf
import pytest
import torch
from helpers import SMALL, train
from transformers import AutoModelForCausalLM, AutoTokenizer

import lm
from lm.convert.exporting.targets import export
from lm.data.placeholders import SYMBOLS
from lm.storage.model_folder import save_model

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not on the PATH")
# By default llama.cpp keeps keys and values in fp16.
GREEDY_IN_FP32 = "--temp 0 -ctk f32 -ctv f32 -fa off -t 1 --no-warmup --no-escape --no-display-prompt --simple-io"
UNUSUAL = {"n_heads": 4, "n_kv_heads": 2, "head_dim": 12, "rope_base": 50.0, "norm_eps": 0.01, "tied_head": False}
CASES = [
    *({}, {"qk_norm": True}, {"bias": True, "d_ff": 40, "doc_mask": True}, UNUSUAL, UNUSUAL | {"qk_norm": True}),
    *({"arch": "gemma", "tied_head": False}, UNUSUAL | {"arch": "gemma", "ple": True, "n_layers": 3}),
]


def llama_cpp(program, folder, *arguments):
    command = [program, "--model", folder / "model.gguf", *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=120)


def completion(folder, *arguments):
    """The program prints from a thread that it may exit ahead of. The text is whole if the timings follow it."""
    runs = (llama_cpp("llama-completion", folder, *GREEDY_IN_FP32.split(), *arguments) for _ in range(20))
    return next(run.stdout for run in runs if b"eval time" in run.stderr)


def greedy_bytes(model, ids, count):
    new = model.generate([model.tokenizer.eod_id, *ids], temperature=0, max_new_tokens=count)
    assert len(set(new)) > 5  # a model that repeats itself would prove little
    return b"".join(map(model.tokenizer.token_bytes, new))


@pytest.mark.integration
@needs_llama_cpp
@pytest.mark.parametrize("settings", CASES, ids=str)
def test_llama_cpp_gives_our_greedy_text(make_model, tmp_path, settings):
    source, prompt = make_model(**settings), "The people  of 今日"
    export(source, "gguf", tmp_path / "gguf")
    ours = lm.load(source)
    text = completion(tmp_path / "gguf", "-n", "40", "-p", prompt)
    assert text.rstrip(b"\n") == greedy_bytes(ours, ours.tokenizer.encode(prompt), 40).rstrip(b"\n")


@pytest.mark.integration
@needs_llama_cpp
def test_a_trained_gemma_with_ple_gives_one_text_in_all_three(corpus, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(corpus[:2] * 40), encoding="utf-8")
    (tmp_path / "val.txt").write_text("The state of a river is new.", encoding="utf-8")
    gemma = "model/arch=gemma", "model.ple=true", "model.context=32", "train.steps=40", "train.log_every=40"
    gemma += f"data.val_path={tmp_path / 'val.txt'}", "train.eval_every=40"
    run, prompt = train(*SMALL, *gemma, f"data.path={tmp_path / 'text.txt'}", f"run.root={tmp_path}").path, "The state"
    for form in "hf", "gguf":
        export(run, form, tmp_path / form)
    ours = lm.load(run)
    text = greedy_bytes(ours, ours.tokenizer.encode(prompt), 20)
    assert completion(tmp_path / "gguf", "-n", "20", "-p", prompt).rstrip(b"\n") == text

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf", trust_remote_code=False)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", trust_remote_code=False)
    [ids] = theirs.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=20)
    assert tokenizer.decode(ids, skip_special_tokens=True) == prompt + text.decode()


@pytest.mark.integration
@needs_llama_cpp
def test_llama_cpp_chats_as_we_do(make_model, make_tokenizer, tmp_path):
    source = make_model(make_tokenizer(roles=("human", "gpt")))
    export(source, "gguf", tmp_path / "gguf")
    ours = lm.load(source)
    chat = "--jinja", "--single-turn", "-n", "30", "-p", "the river"
    text = completion(tmp_path / "gguf", *chat)
    assert greedy_bytes(ours, ours.tokenizer.encode_chat([("human", "the river")], "gpt"), 30) in text


@pytest.mark.integration
@needs_llama_cpp
@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
def test_llama_cpp_gives_our_ids(make_model, make_tokenizer, tmp_path, texts, kind):
    tokenizer = make_tokenizer(kind)
    export(make_model(tokenizer), "gguf", tmp_path / "gguf")
    text = "".join(texts) + "</s> <0x41>"
    if kind == "unigram":  # which has no byte fallback there
        text = "".join(c for c in text if tokenizer.processor.piece_to_id(c.replace(" ", "▁")))
    ids = llama_cpp("llama-tokenize", tmp_path / "gguf", "--ids", "--no-escape", "--no-parse-special", "-p", text)
    assert json.loads(ids.stdout) == [tokenizer.eod_id, *tokenizer.encode(text)]


@pytest.mark.integration
@needs_llama_cpp
@pytest.mark.parametrize("settings", [{}, {"tied_head": False}, {"arch": "gemma", "ple": True}], ids=str)
def test_no_export_writes_a_placeholder_though_the_model_would(make_model, make_tokenizer, tmp_path, settings):
    source, prompt = make_model(make_tokenizer().with_symbols(SYMBOLS), **settings), "The <|link|> of"
    ours = lm.load(source)
    banned = ours.tokenizer.placeholder_ids
    with torch.no_grad():
        ours.model.get_parameter("head.weight" if "tied_head" in settings else "embedding.weight")[banned] *= 3
        if "arch" in settings:  # or it would only repeat the last token
            ours.model.norm.weight[:20] *= -1
    save_model(source, ours.model, ours.tokenizer, {})
    assert set(ours.logits(range(60)).argmax(1).tolist()) & set(banned)
    for form in "hf", "gguf":
        export(source, form, tmp_path / form)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    written = theirs.generate(**tokenizer(["The"] * 8, return_tensors="pt"))
    assert not set(written.flatten().tolist()) & set(banned)
    # llama.cpp still reads the placeholder in the prompt, and all else is unchanged.
    expected = greedy_bytes(ours, ours.tokenizer.encode(prompt), 40)
    assert completion(tmp_path / "gguf", "-n", "40", "-p", prompt).rstrip(b"\n") == expected.rstrip(b"\n")
    endless = "--temp", "0.9", "--seed", "0", "-n", "1000", "--ignore-eos", "--context-shift", "-p", "The"
    sampled = completion(tmp_path / "gguf", *endless)
    assert len(sampled) > 1000
    assert not [symbol for symbol in SYMBOLS if symbol.encode() in sampled]


@pytest.mark.parametrize("qk_norm", [False, True])
def test_a_modelfile_is_closed_to_an_ollama_that_would_garble_the_model(make_model, tmp_path, capsys, qk_norm):
    note = export(make_model(qk_norm=qk_norm), "gguf", tmp_path / "gguf")
    lines = set((tmp_path / "gguf" / "Modelfile").read_text().splitlines())
    gate = {"REQUIRES 0.30.0", "PARAMETER draft_num_predict 0"}
    assert lines & gate == (gate if qk_norm else set())
    assert ("Ollama 0.30" in note) == qk_norm
    assert not capsys.readouterr().err


def test_gemma_gets_no_modelfile(make_model, tmp_path):
    assert "no Modelfile" in export(make_model(arch="gemma"), "gguf", tmp_path / "gguf")
    assert [file.name for file in (tmp_path / "gguf").iterdir()] == ["model.gguf"]


def test_the_file_holds_every_weight_in_fp32(make_model, tmp_path):
    source = make_model()
    export(source, "gguf", tmp_path / "gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "gguf" / "model.gguf").tensors}
    model = lm.load(source).model
    assert sum(tensor.n_elements for tensor in tensors.values()) == sum(map(torch.numel, model.parameters()))
    assert torch.equal(torch.tensor(tensors["blk.1.attn_k.weight"].data), model.blocks[1].attention.qkv.weight[32:64])
    assert (tmp_path / "gguf" / "Modelfile").read_text().startswith("FROM ./model.gguf\n")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"ple": True}, "model.ple=true.*model/arch=gemma"),
        ({"arch": "gemma", "n_layers": 1}, "model.n_layers=1"),
        ({"arch": "gemma", "bias": True}, "model.bias=true"),
        ({"arch": "gpt2"}, "model.arch=gpt2"),
        ({"activation": "gelu"}, "model.activation=gelu"),
        ({"qk_norm": True, "bias": True}, "model.bias=true"),
    ],
)
def test_the_rest_is_refused_with_the_reason(make_model, tmp_path, settings, reason):
    with pytest.raises(lm.UserError, match=f"{reason}.*--to hf"):
        export(make_model(**settings), "gguf", tmp_path / "new" / "gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
