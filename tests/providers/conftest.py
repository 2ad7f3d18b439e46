import pytest

from tests.support.replay import Replayer


@pytest.fixture(scope="module")
def replay():
    replayer = Replayer()
    yield replayer
    replayer.close()
