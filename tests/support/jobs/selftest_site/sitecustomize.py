"""With this folder on PYTHONPATH, every process of a self-test gets simulated hardware, or faults put back in.

SIMULATED_GPUS is their number. PLANTED_FAULTS has names from faults.py.
"""

import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder

import faults

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
CHANGES = [getattr(faults, name) for name in os.environ.get("PLANTED_FAULTS", "").split()]

if gpus := int(os.environ.get("SIMULATED_GPUS", 0)):

    @faults.after_import("selftest.context")
    def simulate(module):
        if "iostall.selftest.jobs" in sys.orig_argv[:3]:
            import simulated_cuda
            import simulated_nvml

            simulated_cuda.install(gpus)
            simulated_nvml.install(gpus)

    CHANGES.append(simulate)


class Finder(MetaPathFinder):
    def find_spec(self, name, path, target=None):
        package, _, inside = name.partition(".")  # the tracer is loaded as _iostall
        changes = [change for change in CHANGES if change.module == inside and package in ("iostall", "_iostall")]
        if not changes:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            for change in changes:
                change(module)

        spec.loader.exec_module = execute_and_change
        return spec


sys.meta_path.insert(0, Finder())
