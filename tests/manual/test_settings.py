from lm.config.settings import KEYS, SWEEP_KEYS
from tools.key_tables import PAGE, updated_page


def test_the_tables_of_keys_are_those_of_the_schema():
    assert PAGE.read_text(encoding="utf-8") == updated_page(), "Run `make docs`."


def test_every_key_has_a_row():
    page = PAGE.read_text(encoding="utf-8")
    assert [key for key in (*KEYS, *SWEEP_KEYS) if f"\n| `{key}` |" not in page] == []
