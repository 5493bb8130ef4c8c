import pytest

from pydelegate.compiler.page import PAGES
from tests.support.shared import ROOT


@pytest.mark.parametrize("name", PAGES)
def test_the_page_is_not_stale(name):
    assert (ROOT / "docs" / name).read_text() == PAGES[name](), "run `make docs`"
