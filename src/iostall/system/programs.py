"""How iostall starts programs of its own from inside a job."""

import os
from pathlib import Path


def environment_for_iostall() -> dict[str, str]:
    """The environment for a child that is not traced, and can import this copy of iostall from any folder."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    package_parent = Path(__file__).parents[2]
    if package_parent.name not in ("site-packages", "dist-packages"):
        paths.append(str(package_parent))
    kept = {name: value for name, value in os.environ.items() if not name.startswith("_IOSTALL_")}
    return {**kept, "PYTHONPATH": os.pathsep.join(paths)}
