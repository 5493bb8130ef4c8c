"""Whatever the manual links to exists, and so does each page that the source names."""

import re
from collections import Counter

import pytest

from tests.support.shared import ROOT

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, ROOT / "tests/captures/README.md"]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link that stays in the project."""
    for target in re.findall(r"\]\(([^):]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(MANUAL) - {file for file, _ in links(ROOT / "README.md")} == set()


def test_the_source_names_only_pages_that_exist():
    folders = ("pydelegate", "delegate_shim", "benchmarks", "interop", "tests")
    sources = [ROOT / "Makefile", *(path for folder in folders for path in (ROOT / folder).rglob("*.py"))]
    named = {name for source in sources for name in re.findall(r"\bdocs/[\w/]+\.md", source.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_changelog_says_each_thing_once():
    """A merge that keeps both sides can double a whole list."""
    text = (ROOT / "CHANGELOG.md").read_text()
    openings = [" ".join(entry.split())[:60] for entry in re.findall(r"^- .*(?:\n  .*)*", text, re.MULTILINE)]
    assert openings and [opening for opening, count in Counter(openings).items() if count > 1] == []
