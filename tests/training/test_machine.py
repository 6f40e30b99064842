"""What lm makes of the machine. No GPU is at hand, so torch's answers about one are given by hand."""

import sys

import pytest
import torch
from helpers import job_of

from lm.config.command import parse
from lm.console import user_facing
from lm.errors import UserError
from lm.schema import HardwareConfig
from lm.training.hardware import Hardware, resolve_hardware, should_compile


@pytest.mark.parametrize(("name", "peak"), [("NVIDIA A100-SXM4-80GB", 312e12), ("NVIDIA RTX A1000", None)])
def test_a_cards_peak_speed_is_found_by_its_whole_name(name, peak):
    assert Hardware("cuda", name, "bf16", True).peak_flops == peak


def old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")


@pytest.mark.parametrize(
    ("capability", "message"),
    [
        (old_driver, "driver .* too old.*cu128 for a Blackwell"),
        (lambda: (6, 1), "too old.*cu126"),
        (lambda: (12, 0), "too new.*cu130"),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_with_the_cure(monkeypatch, capsys, capability, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a"])
    with pytest.raises(UserError, match=message):
        resolve_hardware(HardwareConfig("gpu"))
    assert resolve_hardware(HardwareConfig("auto")).device != "cuda"
    assert "download.pytorch.org" in capsys.readouterr().err


@pytest.mark.parametrize(("capability", "compiles"), [((6, 1), False), ((7, 0), True)])
def test_a_card_that_triton_refuses_is_not_compiled_for(monkeypatch, capability, compiles):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    assert should_compile("auto", "cuda", 1e18) == (compiles and should_compile("auto", "cpu", 1e18))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.d_model=32768", "model.n_layers=1000"], "Lower model.d_model or model.n_layers"),
        (["model.d_model=32768", "model.n_layers=1000", "ideas.softcap=true"], "Lower model.d_model"),
        (["model.context=1000000", "model.n_layers=1000", "train.batch_size=1"], "Lower model.context"),
        (["train.batch_size=1000000000"], "train.batch_size=1000000000 is not valid"),
        (["seed=range(0,3,0)"], "step of 0"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_text_is_read(words, message):
    with pytest.raises(UserError, match=message):
        job_of("hardware=cpu", "data.path=never_read.txt", *words)


def test_control_characters_from_a_file_are_spelt_out(capsys):
    with pytest.raises(SystemExit), user_facing():
        raise UserError("the field '\x1b[2J\0猫\r'")
    assert capsys.readouterr().err == "Error: the field '\\x1b[2J\\x00猫\\r'\n"


def test_windows_is_pointed_to_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(UserError, match="WSL"):
        parse([]).sweep()
