"""Modules that the source names only in a string. Neither the linters nor the type checker see when one has moved."""

import ast
import itertools
import os
import re
import subprocess
import sys

import pytest

from tests.compatibility.product import PACKAGE, module_name

TREES = {module_name(path): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
NODES = [node for tree in TREES.values() for node in ast.walk(tree)]


def strings_in(node):
    return [one.value for one in ast.walk(node) if isinstance(one, ast.Constant) and isinstance(one.value, str)]


def find_programs():
    """The submodules that follow "-m" in a list, a tuple or a call's arguments."""
    found = set()
    for node in NODES:
        if isinstance(node, ast.List | ast.Tuple):
            items = node.elts
        elif isinstance(node, ast.Call):
            items = node.args
        else:
            continue
        for option, target in itertools.pairwise(items):
            if isinstance(option, ast.Constant) and option.value == "-m":
                found.update(name for name in strings_in(target) if name.startswith("iostall."))
    return sorted(found)


def find_features():
    """The modules in the table `_FEATURES`, which the start-up hook loads into a job. It hides their import errors."""
    found = set()
    for node in NODES:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target) == "_FEATURES":
                found.update(name for value in node.value.values for name in strings_in(value))
    return sorted(found)


def start_python(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(PACKAGE.parent)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, input="", capture_output=True, text=True, timeout=120)


def test_the_scan_finds_the_known_programs_and_features():
    assert len(find_programs()) >= 6
    assert len(find_features()) >= 3


@pytest.mark.parametrize("module", find_programs())
def test_a_program_starts(module):
    tree = TREES.get(f"{module}.__main__") or TREES.get(module)
    assert tree, f"the source starts `python -m {module}`, but there is no such module"
    assert f"{module}.__main__" in TREES or "__main__" in strings_in(tree), f"{module} has no main block"
    # It has neither arguments nor input, so it may fail on those, but not on its own code.
    errors = start_python("-m", module).stderr
    assert not re.search("No module named|ImportError|NameError|AttributeError|SyntaxError", errors), errors


@pytest.mark.parametrize("module", find_features())
def test_a_feature_loads_with_the_standard_library_alone(module):
    result = start_python("-S", "-c", f"import iostall.{module}")
    assert result.returncode == 0, result.stderr
