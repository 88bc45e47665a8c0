"""How iostall starts programs of its own from inside a job."""

import os
from pathlib import Path


def environment_for_iostall() -> dict[str, str]:
    """Not traced, and able to import this copy of iostall from any folder."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    own = str(Path(__file__).parents[2])
    paths += [own] * (Path(own).name not in ("site-packages", "dist-packages"))
    kept = {name: value for name, value in os.environ.items() if not name.startswith("_IOSTALL_")}
    return {**kept, "PYTHONPATH": os.pathsep.join(paths)}
