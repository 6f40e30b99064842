"""`lm eval --tasks`, against the harness's own transformers back end on the export."""

import json
import shutil
import socket

import pytest
import yaml

import lm
from lm.cli import main
from lm.convert.exporting.targets import export
from lm.inference.harness_tasks import run_tasks
from lm.storage.folder import RunFolder

QUESTIONS = [
    {"question": "the cat sees", "choices": ["rain 3.", "海", "a dog likes bread"], "answer": 0},
    {"question": "猫 が見る 🌸 12.\n" * 6 + "my neighbour ", "choices": ["likes", "12."], "answer": 0},
    {"question": "", "choices": ["a dog", "7"], "answer": 1},
]
KINDS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}."},
    "greedy": {
        "output_type": "generate_until",
        "doc_to_text": "{{choices[0]}}",
        "doc_to_target": "x",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
    },
}


@pytest.fixture(autouse=True)
def closed_network(monkeypatch, tmp_path):
    """Notes each look-up of a host, and lets none through."""
    hosts = []

    def refuse(host, *_, **__):
        hosts.append(host)
        raise OSError("tests have no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it spends seconds listing packages
    yield
    assert not hosts


@pytest.fixture
def task(tmp_path):
    data = tmp_path / "questions.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in QUESTIONS), encoding="utf-8")

    def write(name, **changes):
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        content = {"task": name, **source, "doc_to_text": "{{question}}", **KINDS[name], **changes}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(content))
        return str(tmp_path / f"{name}.yaml")

    return write


def test_every_kind_of_request_equals_the_transformers_back_end_on_the_export(trained_run, task, tmp_path, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    files = list(map(task, KINDS))
    ours = run_tasks(lm.load(trained_run.path), files)["samples"]
    export(trained_run.path, "hf", tmp_path / "hf")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    reference = HFLM(str(tmp_path / "hf"), device="cpu", trust_remote_code=True, backend="causal")
    theirs = simple_evaluate(reference, tasks=files, task_manager=TaskManager(include_defaults=False))["samples"]

    def responses(samples, name):
        return [response for sample in samples[name] for response in sample["filtered_resps"]]

    (likelihoods, greedy), (expected, expected_greedy) = (
        zip(*responses(s, "choice"), strict=True) for s in (ours, theirs)
    )
    assert len(likelihoods) == 7
    assert (likelihoods, greedy) == (pytest.approx(expected, abs=1e-3), expected_greedy)
    # Left to itself, that back end would put the start of a prompt into each document, and score it.
    reference.add_bos_token = False
    theirs |= simple_evaluate(reference, tasks=files[1:2], task_manager=TaskManager(include_defaults=False))["samples"]
    assert responses(ours, "rolling") == pytest.approx(responses(theirs, "rolling"), abs=1e-3)
    assert responses(ours, "greedy") == responses(theirs, "greedy")
    assert any(responses(ours, "greedy"))


def test_a_chat_model_is_asked_in_its_chat_format(shop_run, task, tmp_path, monkeypatch, capsys):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    colours = ["green", "grey"]
    rows = [
        {"question": f"Paint the door {colour}.", "choices": [f"The door is {c} now." for c in colours], "answer": at}
        for at, colour in enumerate(colours)
    ]
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    files = [task("choice", num_fewshot=1), task("greedy", doc_to_text="{{question}}")]
    ours = run_tasks(lm.load(shop_run.path), files)["samples"]
    assert [sample["filtered_resps"][0][:4] for sample in ours["greedy"]] == ["The "] * 2

    export(shop_run.path, "hf", tmp_path / "hf")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    reference = HFLM(str(tmp_path / "hf"), device="cpu", backend="causal", add_bos_token=False)
    manager = TaskManager(include_defaults=False)
    theirs = simple_evaluate(reference, tasks=files[:1], task_manager=manager, apply_chat_template=True)["samples"]

    def likelihoods(samples):
        return [likelihood for sample in samples["choice"] for likelihood, _ in sample["filtered_resps"]]

    assert likelihoods(ours) == pytest.approx(likelihoods(theirs), abs=1e-3)
    for flags, roles in ([], ["Orsolya", "Bramblebot"]), (["--no-chat-template"], None):
        capsys.readouterr()
        main(["eval", str(shop_run.path), "--tasks", files[0], "--json", *flags])
        assert json.loads(capsys.readouterr().out)["roles"] == roles


def test_a_chat_model_pays_only_for_a_documents_text(shop_run, task):
    model = lm.load(shop_run.path)
    [sample] = run_tasks(model, [task("rolling")], limit=1)["samples"]["rolling"]
    text = model.tokenizer.encode("the cat sees.")
    ids = [model.tokenizer.eod_id, model.tokenizer.role_id("Bramblebot"), *text]
    odds = model.logits(ids[:-1]).log_softmax(-1)[1:]
    assert sample["filtered_resps"] == pytest.approx([float(odds[range(len(text)), text].sum())], abs=1e-3)


def test_the_command_prints_each_metric_and_counts_cut_prompts(trained_run, task, capsys):
    main(["eval", str(trained_run.path), "--tasks", task("choice"), "--limit", "2", "--json"])
    shown = capsys.readouterr()
    figures = json.loads(shown.out)
    assert (figures["examples"], figures["tasks"]["choice"].keys()) == ({"choice": 2}, {"acc", "acc_norm"})
    assert "2 of 5 prompts are longer than the model's context of 16" in shown.err
    main(["eval", str(trained_run.path), "--tasks", task("choice"), "--limit", "2"])
    accuracy = figures["tasks"]["choice"]["acc"]
    assert f"choice (2 examples)\n  acc: {accuracy['value']:.4f} ± {accuracy['stderr']:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "changes", "flags", "expected"),
    [
        ("choice", {"dataset_path": "someone/questions", "dataset_kwargs": None}, [], "Add --download"),
        ("choice", {"doc_to_choice": ["x y " * 30, "b"]}, [], "can score 1 to 16"),
        ("choice", {"doc_to_text": "{{nothing}}"}, [], "Check the task"),
        ("greedy", {"generation_kwargs": {"until": ["."], "num_beams": 4}}, [], "num_beams"),
        ("choice", {}, ["gone.yaml"], "no task file gone.yaml"),
        ("choice", {}, ["--stride", "2"], "--stride would do nothing with --tasks"),
    ],
)
def test_what_cannot_be_done_gets_one_message(trained_run, task, capsys, kind, changes, flags, expected):
    with pytest.raises(SystemExit, match="1"):
        main(["eval", str(trained_run.path), "--tasks", task(kind, **changes), *flags])
    assert expected in capsys.readouterr().err.splitlines()[-1]


def test_a_task_is_a_measure_with_its_examples_and_its_direction(trained_run, task, tmp_path):
    run = RunFolder(shutil.copytree(trained_run.path, tmp_path / "runs" / "one"))
    names = task("choice"), f"{task('rolling')}:bits_per_byte"
    for name in names:
        lm.report(run.path.parent, score=name)
    accuracy, bits = map(run.stored_measures().get, names)
    results = run_tasks(lm.load(run.path), [names[0]])
    assert accuracy.shares == pytest.approx([sample["acc"] / 3 for sample in results["samples"]["choice"]])
    assert (accuracy.better, bits.better, bits.shares) == ("higher", "lower", [])
    assert str(tmp_path / "questions.jsonl") in accuracy.files
    assert str(tmp_path) not in (run.path.parent / "report.md").read_text()
