import pytest

from lm.config.expand import expand


@pytest.mark.parametrize(("family", "word"), [("gpt2", "model.rope_base=500"), ("gemma", "model.qk_norm=false")])
def test_a_key_that_the_family_has_no_use_for_is_named(family, word, capsys):
    expand([f"model/arch={family},llama", word])
    expand([f"model/arch={family}"])
    assert capsys.readouterr().err == ""
    expand([f"model/arch={family}", word])
    assert f"{word.split('=')[0]} does nothing, since the {family} family" in capsys.readouterr().err
