"""Code that is loaded into a job imports only the standard library, and the rest of iostall only by relative name."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import iostall

PACKAGE = Path(iostall.__file__).parent
PATTERNS = ("inject/*.py", "trace/*.py", "**/hooks/*.py", "stage/api.py")
# Stage(policy=) imports the policy reader lazily, in the job's own iostall.
LAZY_EXCEPTIONS = {("iostall.stage.job", "iostall.pacing.policy")}
# Loads the package by its path and under another name, as `iostall run` does.
LOADER = """
import importlib, importlib.util, sys
spec = importlib.util.spec_from_file_location("_iostall", sys.argv[1])
sys.modules["_iostall"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["_iostall"])
for name in sys.argv[2:]:
    importlib.import_module("_" + name)
"""


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


PATHS = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def imports_in(node):
    """Those inside functions too, but not those that only a type checker runs."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child)


def find_injected_modules():
    """For each module that may be loaded into a job, the top-level packages that it imports by absolute name."""
    found = {}
    pending = [name_of(path) for pattern in PATTERNS for path in PACKAGE.glob(pattern)]
    while pending:
        name = pending.pop()
        if name in found or name not in PATHS:
            continue
        found[name] = set()
        package = ".".join(PATHS[name].relative_to(PACKAGE.parent).parent.parts)
        pending.append(name.rpartition(".")[0])
        for node in imports_in(ast.parse(PATHS[name].read_text())):
            if isinstance(node, ast.Import):
                found[name].update(alias.name.partition(".")[0] for alias in node.names)
            elif not node.level:
                found[name].add(node.module.partition(".")[0])
            else:
                target = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                if (name, target) not in LAZY_EXCEPTIONS:
                    pending += [target, *(f"{target}.{alias.name}" for alias in node.names)]
    return found


def test_injected_code_needs_only_the_standard_library():
    modules = find_injected_modules()
    assert {"iostall.stage.reader", "iostall.stage.peers.client", "iostall.recording.schema"} <= set(modules)
    foreign = {name: packages - sys.stdlib_module_names for name, packages in modules.items()}
    assert {name: packages for name, packages in foreign.items() if packages} == {}

    command = [sys.executable, "-I", "-S", "-c", LOADER, PACKAGE / "__init__.py", *modules]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
