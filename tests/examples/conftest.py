from contextlib import closing

import pytest

from tests.support.example_shell import ExampleShell


@pytest.fixture
def shell(tmp_path, upstream):
    with closing(ExampleShell(tmp_path, upstream.url)) as example_shell:
        yield example_shell
