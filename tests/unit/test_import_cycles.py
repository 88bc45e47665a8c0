"""No module imports itself by way of others, not even inside a function or for an annotation."""

import graphlib

import grimp


def find_cycle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def build_graph(package):
    return grimp.build_graph(package, exclude_type_checking_imports=False, cache_dir=None)


def test_the_source_has_no_import_cycle():
    graph = build_graph("iostall")
    assert "iostall.cli.main" in graph.modules
    assert find_cycle(graph) is None


def test_a_cycle_through_an_annotation_is_found(tmp_path, monkeypatch):
    package = tmp_path / "cyclic"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("from . import second\n")
    (package / "second.py").write_text("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from . import first\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(find_cycle(build_graph("cyclic"))) == {"cyclic.first", "cyclic.second"}
