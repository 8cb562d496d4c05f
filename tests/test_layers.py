"""Imports point down the layers of docs/architecture.md, and the libraries' private names stay in one place."""

import ast
import graphlib
import importlib
import pkgutil
import re
import sys
from functools import cache
from itertools import chain
from pathlib import Path
from types import FunctionType, ModuleType

from helpers import ROOT
from lightning import LightningModule, Trainer
from torch.optim import Adam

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


def test_graphs_know_nothing_of_rl_or_lightning():
    used = {name for path in PACKAGE.glob("graph/*.py") for name in imported(path)}
    assert "torch" in used
    assert not {name for name in used if name.startswith(("lightning", "gymnasium"))}
    assert not {name for name in used if re.match(r"lit_rl\.(?!graph\.|utils\.)", name)}
    words = re.compile(r"\b(agent|polic(y|ies)|environment|episode|reward|trainer)s?\b", re.IGNORECASE)
    assert [path.name for path in PACKAGE.glob("graph/*.py") if words.search(path.read_text("utf-8"))] == []


def test_the_files_of_the_strategies_import_each_other_in_one_order():
    imports = {
        path.stem: {name.split(".")[2] for name in imported(path) if name.startswith("lit_rl.strategies.")}
        for path in PACKAGE.glob("strategies/*.py")
    }
    assert "launcher" in imports["hogwild"]
    graphlib.TopologicalSorter(imports).prepare()  # which raises for a cycle


# Private names

HOMES = {"torch": "graph", "lightning": "core/trainer"}
PUBLIC = {"_asdict", "_fields", "_make", "_replace", "_exit"}  # Python's own, in spite of the underscore


def is_private(name):
    return name.isidentifier() and name.startswith("_") and not name.endswith("__") and name not in {"_", *PUBLIC}


@cache
def names_of(kind):
    """The private names that a class defines, or that its methods use."""
    members = [getattr(each, "fget", None) or getattr(each, "__wrapped__", each) for each in vars(kind).values()]
    used = [name for each in members if isinstance(each, FunctionType) for name in each.__code__.co_names]
    return set(filter(is_private, [*vars(kind), *used]))


@cache
def library_names(library):
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.split(".")[0] == library]
    classes = {each for module in modules for each in module.values() if issubclass(type(each), type)}
    own = [names_of(kind) for kind in classes if str(kind.__module__).split(".")[0] == library]
    return set(filter(is_private, chain(*modules))).union(*own)


def inherited_names(kind):
    """Each private name of a class's bases, with the library whose class is the first to have it."""
    bases = [(base, base.__module__.split(".")[0]) for base in kind.__mro__]
    return {name: library for base, library in bases if library in HOMES for name in names_of(base)}


def mentions(node, in_class=None):
    """Private names as attributes, definitions or strings: each name, whether it is defined here, and the class."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Attribute):
            on_self = ast.unparse(child.value) in ("self", "cls", "super()")
            yield child.attr, on_self and isinstance(child.ctx, ast.Store), in_class if on_self else None
        elif isinstance(child, ast.FunctionDef):
            yield child.name, True, in_class
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id, True, in_class
        elif isinstance(child, ast.Constant) and isinstance(child.value, str):
            yield child.value, False, None
        yield from mentions(child, child.name if isinstance(child, ast.ClassDef) else in_class)


def private_uses(modules):
    """The private names of torch and Lightning in some modules, each with its file and the libraries that have it."""
    found, unowned, owned = [], [], set()
    for module in modules:
        path = Path(module.__file__)
        for name in imported(path):
            if (library := name.split(".")[0]) in HOMES and any(map(is_private, name.split("."))):
                found.append((path, name, {library}))
        for name, defined, in_class in mentions(ast.parse(path.read_text("utf-8"))):
            if not is_private(name):
                continue
            if library := inherited_names(vars(module).get(in_class, object)).get(name):
                found.append((path, name, {library}))
            elif defined:
                owned.add(name)
            elif in_class is None:  # Otherwise it is on `self`, and not inherited from a library.
                unowned.append((path, name, {library for library in HOMES if name in library_names(library)}))
    # On another object than `self`, a name that these classes have counts as theirs, even if lit_rl has one like it.
    owned -= {name for kind in (LightningModule, Trainer, Adam) for name in inherited_names(kind)}
    return found + [use for use in unowned if use[1] not in owned and use[2]]


def test_private_names_of_torch_and_of_lightning_are_each_used_in_one_folder():
    names = [each.name for each in pkgutil.walk_packages([str(PACKAGE)], "lit_rl.") if "__main__" not in each.name]
    misplaced = {
        f"{path.relative_to(PACKAGE)}: {name}"
        for path, name, libraries in private_uses(map(importlib.import_module, names))
        if not any(path.is_relative_to(PACKAGE / HOMES[library]) for library in libraries)
    }
    assert not misplaced, sorted(misplaced)


def test_each_way_of_using_a_private_name_is_found():
    source = """
import torch
from lightning import LightningModule
from torch._guards import tracing

class Offender(LightningModule):
    def _apply(self, function):
        self._own = self._trainer
        return torch._foreach_add_, self.trainer._signal_connector, self._own

def peek(optimizer, offender):
    return getattr(optimizer, "_optimizer_step_pre_hooks"), offender._own
"""
    Path("offender.py").write_text(source)
    module = ModuleType("offender")
    module.__file__ = "offender.py"
    exec(source, vars(module))
    assert {name: libraries for _, name, libraries in private_uses([module])} == {
        "torch._guards.tracing": {"torch"},
        "_apply": {"torch"},
        "_foreach_add_": {"torch"},
        "_optimizer_step_pre_hooks": {"torch"},
        "_trainer": {"lightning"},
        "_signal_connector": {"lightning"},
    }
