"""The hook registry, and the tables of the features that use it."""

import importlib
import importlib.machinery
import importlib.util
from pathlib import Path

import pytest

from iostall.inject.boot import sitecustomize
from iostall.inject.registry import Hook, HookRegistry


def feature_module(variable):
    return importlib.import_module(f"iostall.{sitecustomize._FEATURES[variable]}")


@pytest.mark.parametrize("variable", sitecustomize._FEATURES)
def test_every_hook_names_a_function(variable):
    feature = feature_module(variable)
    assert feature.HOOKS
    for hook in feature.HOOKS:
        assert callable(hook.load(feature.__package__)), hook.function


def test_every_library_of_a_feature_that_loads_late_makes_it_load():
    late = set(sitecustomize._FEATURES) - set(sitecustomize._LOADED_AT_START)
    libraries = {hook.module.partition(".")[0] for variable in late for hook in feature_module(variable).HOOKS}
    assert libraries == set(sitecustomize._ROOTS)


def test_a_hook_is_one_file_and_one_row_and_a_failed_one_stops_no_other(monkeypatch):
    Path("new_library.py").write_text("VALUE = 1")
    Path("new_hook.py").write_text("def hook(seen, module): seen.append(module.VALUE)")
    monkeypatch.syspath_prepend(Path.cwd())
    seen = []

    class Feature(HookRegistry):
        def on_failure(self, hook, error):
            seen.append((hook.covers, type(error)))

    rows = [Hook("new_library", "new_hook:gone", "writes"), Hook("new_library", "new_hook:hook", "reads")]
    finder = sitecustomize._Boot()
    finder._loaded["_IOSTALL_STAGE"] = Feature(rows, None, seen)
    monkeypatch.setattr(sitecustomize, "_SETTINGS", {"_IOSTALL_STAGE": ""})
    monkeypatch.setattr("sys.meta_path", [finder, importlib.machinery.PathFinder])
    spec = importlib.util.find_spec("new_library")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    assert seen == [("writes", AttributeError), 1]
