from pathlib import Path

import pytest

from lm.cli import main


@pytest.mark.parametrize("command", [["export", "--to", "hf"], ["export", "--to", "gguf"], ["import"]], ids=str)
@pytest.mark.parametrize("out", ["source", "source/config.json", "source/config.json/inside", "."])
def test_nothing_is_replaced(make_model, tmp_path, capsys, command, out):
    source = make_model()

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    with pytest.raises(SystemExit, match="1"):
        main([*command, str(source), "--out", str(tmp_path / out)])
    assert "Give --out a new or empty folder" in capsys.readouterr().err
    assert contents() == before


def test_the_current_folder_serves_if_it_is_empty(make_model, tmp_path, monkeypatch):
    source = make_model()
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    main(["export", str(source), "--to", "gguf", "--out", "."])
    assert {path.name for path in Path().iterdir()} == {"Modelfile", "model.gguf"}
