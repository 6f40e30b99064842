"""Tiny random models that transformers computes, from the import through adapters to the export."""

import hashlib
import json
import os
import shutil
import signal
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import peft
import pytest
import tokenizers as tk
import torch
import torch.nn.functional as F
import transformers as hf
from convert.random_models import save_random_model
from helpers import job_of, random_ids, same_weights, start, train
from sentencepiece import SentencePieceProcessor
from starlette.testclient import TestClient

import lm
from lm.cli import main
from lm.convert.exporting.targets import export
from lm.convert.importing.models import import_model
from lm.data.placeholders import SYMBOLS
from lm.ideas.chosen import NO_IDEAS
from lm.inference.generation import Sampling, generate_ids
from lm.inference.openai_api import ServedModel
from lm.inference.scoring import losses_by_token, windows
from lm.inference.server import Server
from lm.storage.checkpoint import load_checkpoint
from lm.storage.model_folder import find_model, save_model

HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 24, "max_position_embeddings": 48}
SCALED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
FAMILIES = {
    "qwen2": HEADS | {"tie_word_embeddings": True},
    "llama": HEADS | {"rope_parameters": SCALED | {"original_max_position_embeddings": 16}},
    "gemma2": HEADS | {"head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 2.0},
    "granite": HEADS | {"logits_scaling": 3.0},
    "phi": HEADS,  # its head has a bias
    "mamba": {"state_size": 4},  # it has no attention, so no keys to cache
}
QUICK = "hardware=cpu", "hardware.precision=fp32", "wandb.mode=disabled", "optim.warmup=1", "model.context=16"
PROMPTS = [[3, 4, 5, 6, 7, 3, 4, 8, 9], [9]]


def tokenizer_of(kind, corpus):
    """One with SentencePiece's spelling, unless it is WordPiece."""
    letters = sorted(set("".join(corpus)) | set("/0123456789猫海🌸が見る") - {" "})
    controls = ["<unk>", "</s>"]
    words = ["the", "cat", "dog", "rain"]
    if kind == "WordPiece":
        names = [*controls, *words, *letters, *(f"##{letter}" for letter in letters)]
        made = tk.Tokenizer(tk.models.WordPiece({name: id for id, name in enumerate(names)}, unk_token="<unk>"))
        made.pre_tokenizer = tk.pre_tokenizers.BertPreTokenizer()
        made.decoder = tk.decoders.WordPiece()
    else:
        names = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters, "▁t", "he", "▁the"]
        scores = [(name, 0.0 if name in controls else -5.0) for name in names]
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
        ids = {name: id for id, name in enumerate(names)}
        bpe = tk.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True)
        made = tk.Tokenizer(bpe if kind == "BPE" else tk.models.Unigram(scores, 0, byte_fallback=True))
        made.pre_tokenizer = tk.pre_tokenizers.Metaspace()
        made.decoder = tk.decoders.Sequence([tk.decoders.Replace("▁", " "), tk.decoders.ByteFallback()])
    return hf.PreTrainedTokenizerFast(tokenizer_object=made, unk_token="<unk>", eos_token="</s>")


def save(folder, family, tokenizer, **settings):
    shape = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_hidden_layers": 2}
    ends = {"bos_token_id": None, "eos_token_id": 1, "pad_token_id": len(tokenizer) - 4}
    config = hf.AutoConfig.for_model(family, **shape, **ends, **FAMILIES.get(family, {}), **settings)
    return save_random_model(folder, config, tokenizer)


@pytest.fixture
def imported(tmp_path, monkeypatch, corpus):
    """It leaves the model in the folder `ours`, and returns transformers' own."""
    monkeypatch.chdir(tmp_path)

    def make(family="qwen2", kind="BPE", **settings):
        model = save(tmp_path / "theirs", family, tokenizer_of(kind, corpus), **settings)
        import_model("theirs", None, tmp_path / "ours")
        return model

    return make


@torch.no_grad()
def assert_alike(ours, theirs):
    ids = random_ids(33, vocab_size=300)
    logits = theirs(ids[None, :16]).logits[0]
    torch.testing.assert_close(ours.logits(ids[:16]), logits, rtol=0, atol=2e-5)
    nats = losses_by_token(ours.model, ids.numpy(), windows(33, 16))
    expected = [theirs(row[None], labels=row[None]).loss.item() for row in (ids[:17], ids[16:])]
    assert nats[1:].reshape(2, 16).mean(1) == pytest.approx(expected, abs=1e-5)
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    greedy = [theirs.generate(torch.tensor([prompt]), **options)[0, -6:].tolist() for prompt in PROMPTS]
    assert generate_ids(ours.model, PROMPTS, Sampling(max_new_tokens=6, temperature=0)) == greedy


@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_transformers_before_and_after_lora(imported, family, text_folder, tmp_path):
    theirs = imported(family)
    ours = lm.load("ours")
    assert (ours.model.config.arch, ours.model.cacheable) == ("transformers", family != "mamba")
    assert (ours.model.head_matrix is not None) == (family in ("qwen2", "llama", "mamba"))
    assert_alike(ours, theirs)

    words = f"data.path={text_folder}", "data.val_fraction=0.03", "train.lora=2", "train.steps=3", "train.eval_every=3"
    run = train("train.init_from=ours", *QUICK, *words)
    assert run.result().best_step == 3
    adapters = {name.removeprefix("network."): value for name, value in saved_weights(run).items()}
    targets = {name.partition(".lora_")[0] for name in adapters}
    holder = torch.nn.ModuleDict(theirs.named_children())  # peft refuses some layers of a model that it knows as Mamba
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=32, target_modules=targets), holder)
    assert not theirs.load_state_dict(adapters, strict=False).unexpected_keys
    if family == "mamba":  # it reads some weights without calling their layers
        [part.merge() for part in theirs.modules() if isinstance(part, peft.tuners.lora.LoraLayer)]
    assert_alike(lm.load(run.path), theirs)
    export(run.path, "hf", tmp_path / "hf")
    assert_alike(lm.load(run.checkpoint("last")), hf.AutoModelForCausalLM.from_pretrained("hf"))


def saved_weights(run):
    return load_checkpoint(run.checkpoint("last"))["model"]


@pytest.mark.parametrize("extra", ["train.lora=2 train.recompute=true", "optim=muon"])
def test_it_learns_new_speakers_and_resumes_exactly(imported, in_step, tmp_path, extra):
    imported(attention_dropout=0.1)
    chats = [[("user", f"the cat {number}"), ("assistant", "rain")] for number in range(40)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = "train.init_from=ours", "data.path=chats.jsonl", *QUICK, "train.steps=4", *extra.split()
    whole = train(*arguments, "run.name=whole")
    in_step(2, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        train(*arguments)
    assert same_weights(train(*arguments), whole)
    network = lm.load(whole.path).model.network
    assert network.lm_head.weight is network.model.embed_tokens.weight
    assert len(network.lm_head.weight[-3:].unique(dim=0)) == 3


def test_ideas_that_vote_work_and_those_that_need_blocks_are_refused(imported, text_folder, tmp_path):
    imported()
    arguments = "train.init_from=ours", f"data.path={text_folder}", *QUICK, "train.steps=1"
    for idea in "gated_attention", "softcap":
        with pytest.raises(lm.UserError, match=f"idea {idea} .* lm's own architectures"):
            job_of(*arguments, f"ideas.{idea}=true")
    run = train(*arguments, "ideas.counts=true", "ideas.recent=true", "train.lora=2")
    assert run.result().val_bpb < 0.7 * run.metrics()[0]["val/bpb"]
    ours = lm.load(run.path)
    ids = torch.tensor([ours.tokenizer.encode("the cat sees rain 1.")[:12]])
    logits = ours.logits(ids)
    torch.testing.assert_close(logits.exp().sum(2), torch.ones(ids.shape))
    nats = losses_by_token(ours.model, ids[0].numpy(), windows(ids.size(1), 16))
    np.testing.assert_allclose(nats[1:], F.nll_loss(logits[0, :-1], ids[0, 1:], reduction="none"), atol=1e-5)
    prompts = [ids[0, :7].tolist(), [9]]
    for prompt, new in zip(
        prompts, ours.generate(prompts, temperature=0, min_new_tokens=5, max_new_tokens=5), strict=True
    ):
        assert ours.logits(prompt + new[:-1])[-5:].argmax(1).tolist() == new
    export(run.path, "hf", tmp_path / "hf")
    exported = hf.AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True)
    torch.testing.assert_close(exported(ids).logits, logits)


@pytest.mark.parametrize("family", ["gemma2", "mamba"])
def test_auto_mixes_into_a_network_that_reads_its_whole_memory(imported, family, text_folder):
    theirs = imported(family)
    run = train("model=auto", "train.init_from=ours", f"data.path={text_folder}", "train.frozen=true", *QUICK)
    assert run.result().val_bpb < 0.7 * run.metrics()[0]["val/bpb"]
    model = lm.load(run.path).model
    model.hooks.mixer.silence()
    ids = random_ids(48, vocab_size=300)
    nats = losses_by_token(model, ids.numpy(), windows(48, model.max_length))
    assert nats[1:].mean() == pytest.approx(theirs(ids[None], labels=ids[None]).loss.item(), abs=1e-4)


def test_a_model_that_sees_later_tokens_is_refused(imported):
    with pytest.raises(lm.UserError, match="sees later tokens"):
        imported("bert", num_attention_heads=2, intermediate_size=8)


def test_a_config_cannot_choose_a_kernel_to_run(imported, tmp_path):
    theirs = imported()
    file = tmp_path / "theirs/config.json"
    keys = "attn_implementation", "_attn_implementation", "_attn_implementation_internal"
    file.write_text(json.dumps(json.loads(file.read_text()) | dict.fromkeys(keys, "no such kernel")))
    import_model("theirs", None, tmp_path / "again")
    assert_alike(lm.load("again"), theirs)


@pytest.mark.parametrize(
    ("kind", "exact", "inexact"),
    [("Unigram", "the </s> 猫\n\tcafé.", "a▁b▁c"), ("WordPiece", "the cat, a dog.", "the cat ,a dog .")],
)
def test_any_tokenizer_scores_the_bytes_of_a_text_or_refuses_it(imported, capsys, tmp_path, kind, exact, inexact):
    theirs = imported(kind=kind)
    tokenizer = lm.load("ours").tokenizer
    ids = tokenizer.encode(exact)
    assert tokenizer.decode(ids) == exact
    (tmp_path / "exact.txt").write_text(exact)
    (tmp_path / "inexact.txt").write_text(inexact)
    capsys.readouterr()
    main(["eval", "ours", "--data", "exact.txt", "--json"])
    row = torch.tensor([[tokenizer.eod_id, *ids]])
    bits = theirs(row, labels=row).loss.item() * len(ids) / np.log(2)
    assert json.loads(capsys.readouterr().out)["bpb"] == pytest.approx(bits / len(exact.encode()))
    with pytest.raises(SystemExit):
        main(["eval", "ours", "--data", "inexact.txt"])
    assert "loses some of this text" in capsys.readouterr().err


def test_the_gguf_export_prepares_llama_cpps_converter(imported, tmp_path):
    theirs = imported("gemma2")
    assert "convert_hf_to_gguf.py" in export("ours", "gguf", tmp_path / "gguf")
    assert (tmp_path / "gguf/Modelfile").read_text().startswith("FROM ./model.gguf")
    ours = lm.load("ours")
    assert_alike(ours, hf.AutoModelForCausalLM.from_pretrained("gguf"))
    pieces = SentencePieceProcessor(model_file="gguf/tokenizer.model")
    assert pieces.encode("the other é") == ours.tokenizer.encode("the other é")
    assert theirs.config.vocab_size == len(pieces)


@pytest.mark.parametrize(("family", "settings"), [("qwen2", {}), ("gpt2", {"num_attention_heads": 2})])
def test_the_model_for_their_converter_is_a_stock_one_that_bans_placeholders(imported, tmp_path, family, settings):
    imported(family, **settings)
    stored = find_model("ours")
    tokenizer = stored.tokenizer().with_symbols(SYMBOLS)
    model = stored.build(replace(stored.config, doc_mask=family == "gpt2"), tokenizer, NO_IDEAS)
    banned = tokenizer.banned_in_exports
    model.head.weight.data[banned] = 5.0
    save_model(tmp_path / "tuned", model, tokenizer, {})
    export("tuned", "gguf", tmp_path / "gguf")
    theirs = hf.AutoModelForCausalLM.from_pretrained("gguf", trust_remote_code=False)
    assert banned
    assert not theirs.config.tie_word_embeddings
    assert theirs.get_input_embeddings().weight.equal(model.head.weight)
    changed = (theirs.lm_head.weight != model.head.weight).any(1)
    assert changed.nonzero().flatten().tolist() == banned
    assert theirs.lm_head.weight[banned].abs().max() < 0.1


REVISION = "c0ffee".ljust(40, "0")


@pytest.fixture
def hub(tmp_path, corpus):
    """The address of a server that has one model, and the paths that it was asked for."""
    save(tmp_path / "served", "qwen2", tokenizer_of("BPE", corpus))
    files = {file.name: file.read_bytes() for file in (tmp_path / "served").iterdir()}
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(path := self.path.partition("?")[0])
            tree = [{"type": "file", "path": name, "size": len(body), "oid": name} for name, body in files.items()]
            about = {"id": "owner/name", "sha": REVISION, "siblings": [{"rfilename": name} for name in files]}
            body = files.get(path.rpartition("/")[2]) or json.dumps(tree if "/tree/" in path else about).encode()
            self.send_response(200)
            etag = hashlib.sha1(body).hexdigest()
            for header in ("Content-Length", len(body)), ("ETag", etag), ("X-Repo-Commit", REVISION):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.mark.integration
def test_a_model_on_the_hub_is_imported_once_and_its_revision_is_recorded(hub, text_folder, tmp_path, monkeypatch):
    address, asked = hub
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LM_CACHE", str(tmp_path / "cache"))
    own_hub = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    command = start("generate", "hf://owner/name", module="lm", env=os.environ | own_hub)
    assert "Importing hf://owner/name" in (output := command.communicate()[0]), output
    assert command.returncode == 0, output
    assert f"/owner/name/resolve/{REVISION}/model.safetensors" in asked

    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("it asked the hub again"))
    text = f"data.path={text_folder}", *QUICK, "train.steps=1"
    run = train("train.init_from=hf://owner/name", "train.lora=2", *text)
    assert (run.config()["train"]["init_from"], run.manifest().start_revision) == ("hf://owner/name", REVISION)
    shutil.rmtree("cache/downloads")
    assert job_of(f"train.init_from={run.path}", *text).steps == 1


def test_it_is_served(imported):
    imported("gemma2")
    ours = lm.load("ours")
    request = {"model": "ours", "prompt": "the cat", "temperature": 0, "max_tokens": 5}
    client = TestClient(Server(ServedModel(ours, "ours"), None).app, base_url="http://127.0.0.1")
    reply = client.post("/v1/completions", json=request).json()
    assert reply["choices"][0]["text"] == ours.generate("the cat", temperature=0, max_new_tokens=5)
