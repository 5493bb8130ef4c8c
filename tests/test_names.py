"""One type has one name, and one name means one type, across the whole package."""

import ast
from collections import defaultdict

from tests.support.shared import ROOT


def type_names(source):
    """The classes and aliases at the top of a module. A leading underscore makes no new name."""
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.ClassDef):
            yield statement.name.lstrip("_")
        elif isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
            name = target.id.lstrip("_")
            if name[:1].isupper() and not name.isupper() and "TypeVar" not in ast.unparse(statement.value):
                yield name


def test_no_type_name_is_defined_twice():
    places = defaultdict(list)
    for path in (ROOT / "pydelegate").rglob("*.py"):
        if path.match("npu/rk3576/registers.py"):  # both chips' blocks have the hardware's names
            continue
        for name in type_names(path.read_text(encoding="utf-8")):
            places[name].append(str(path.relative_to(ROOT)))
    assert len(places) > 100
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
