"""Prints the name of every metric, including those that this machine has no hardware for.

A scrape cannot list those. So this loads the folder that defines one known metric, and lists every object of the same
class as that metric's definition. It runs as a process of its own, where no test has made such objects.
"""

import gc
import importlib

from tests.compatibility.product import PACKAGE, module_name

KNOWN = "job_loader_start_seconds_total"


def main():
    (source,) = [path for path in PACKAGE.rglob("*.py") if f'"{KNOWN}"' in path.read_text()]
    for path in source.parent.glob("*.py"):
        importlib.import_module(module_name(path))
    objects = [one for one in gc.get_objects() if str(type(one).__module__).startswith("iostall.")]
    (known,) = [one for one in objects if getattr(one, "name", None) == KNOWN]
    for one in objects:
        if type(one) is type(known):
            print(f"iostall_{one.name}")


if __name__ == "__main__":
    main()
