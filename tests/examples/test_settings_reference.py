"""docs/reference/settings.md, and the script that generates it."""

import re
import runpy

import pytest

from streamweir.settings import Settings, load_config
from streamweir.settings.limits import Retry
from tests.support.markdown_examples import REPOSITORY_ROOT

GENERATOR = runpy.run_path(str(REPOSITORY_ROOT / "docs/generate_settings.py"))
PAGE = (REPOSITORY_ROOT / "docs/reference/settings.md").read_text(encoding="utf-8")


def test_page_is_current():
    assert GENERATOR["generate_page"]() == PAGE, "run `make settings-reference`"


def test_setting_without_a_description_is_an_error():
    class ExtendedRetry(Retry):
        jitter: float = 0.5

    with pytest.raises(ValueError, match=r"ExtendedRetry\.jitter has no docstring"):
        list(GENERATOR["generate_lines"](ExtendedRetry))


def test_each_listed_variable_sets_its_setting_to_the_listed_default(tmp_path, monkeypatch):
    rows = re.findall(r"<sub>`(\w+)`</sub> \| [^|]+ \| `(.+?)` \|", PAGE)
    defaults = {name: value for name, value in rows if not re.search("__(NAME|PATTERN)__", name)}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {name: value.strip('"') for name, value in defaults.items()})

    settings = load_config().settings

    assert settings.model_dump() == Settings().model_dump()
    assert settings.limits.model_fields_set == set(type(settings.limits).model_fields)
