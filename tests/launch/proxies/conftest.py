import pytest


@pytest.fixture
def unbudgeted(small):
    return [word for word in small if not word.startswith("train.steps")]
