"""The folder that `run --checkpoints` keeps on the local disk."""

import contextlib
import os
from pathlib import Path

from iostall.checkpoint.redirect.places import FINISHED, Places
from iostall.checkpoint.store.local_saves import LocalSaves
from iostall.pacing.settings import settings_for


def test_an_agent_leaves_no_mark_in_a_folder_that_is_being_removed(monkeypatch):
    saves = LocalSaves.create(Path("local"), settings_for(os.path.abspath("out"), None, None), [])
    (description,) = Path("local").glob("*/*/*/places.json")
    agents_view = Places.read(str(description.parent.absolute()))
    unlink = os.unlink

    def unlink_beside_the_agent(*args, **kwargs):
        unlink(*args, **kwargs)
        with contextlib.suppress(FileNotFoundError):
            agents_view.mark(FINISHED)

    monkeypatch.setattr(os, "unlink", unlink_beside_the_agent)
    assert saves.conclude(None) == []
    assert list(Path("local").glob("*/*")) == []
