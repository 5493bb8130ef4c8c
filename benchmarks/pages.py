"""The blocks of docs/ that hold the benchmark's output."""

from benchmarks.networks import ROOT

DOCS = ROOT / "docs"
CLOSING = "<!-- end -->"


def opening(name: str) -> str:
    return f"<!-- make figures: {name} -->"


def write_block(name: str, text: str) -> bool:
    """False if no page has that block."""
    for page in sorted(DOCS.rglob("*.md")):
        before, found, rest = page.read_text().partition(opening(name))
        if found:
            page.write_text(f"{before}{found}\n{text}\n{rest[rest.index(CLOSING) :]}")
            return True
    return False
