"""Imports point down the layers that docs/architecture.md lists."""

import ast
import re

from helpers import ROOT

PACKAGE = ROOT / "lit_rl"
LAYERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.MULTILINE)


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def depth(name):
    """Files in the package itself come first. Its public names come from all layers up to deploy."""
    part = name.removesuffix(".py")
    if part in LAYERS:
        return LAYERS.index(part)
    return -1 if part[:1].islower() and (PACKAGE / f"{part}.py").exists() else LAYERS.index("deploy") + 0.5


def test_no_import_points_up():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    wrong = [
        (str(path), name)
        for path in PACKAGE.rglob("*.py")
        for name in imported(path)
        if name.split(".")[0] == "lit_rl" and path.name != "__main__.py"
        if depth(f"{name}.".split(".")[1]) > depth(path.relative_to(PACKAGE).parts[0])
    ]
    assert wrong == []


def test_the_maths_needs_neither_lightning_nor_gymnasium():
    used = {name.split(".")[0] for path in PACKAGE.glob("functional/*.py") for name in imported(path)}
    assert "torch" in used
    assert not used & {"lightning", "gymnasium"}
