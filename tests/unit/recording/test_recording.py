"""The recording: what is kept, what is not, and how damage reads."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iostall.diagnose.diagnosis import diagnose
from iostall.errors import IostallError
from iostall.recorder.mirror import Mirror
from tests.support.recordings import contents, make_part


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_part(tmp_path_factory.mktemp("original"))


@given(st.data())
def test_any_damage_gives_a_report_or_a_clear_error(original, data):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(original, Path(folder, "part"))
        path = Path(folder, "part", data.draw(st.sampled_from(sorted(os.listdir(original)))))
        content = path.read_bytes()
        start, junk = data.draw(st.integers(0, len(content))), data.draw(st.binary(max_size=80))
        path.write_bytes(content[:start] + junk + data.draw(st.sampled_from([b"", content[start + len(junk) :]])))
        try:
            lost = diagnose([Path(folder)]).report.verdict.lost_fraction
        except IostallError as error:
            lost = None
            assert folder in str(error)  # noqa: PT017
        assert lost is None or 0 <= lost <= 1


def test_a_failed_copy_is_simply_repeated():
    source = make_part(Path("spool"))
    mirror = Mirror(source, Path("out"))
    mirror.copy()
    with open(source / "ticks.bin", "ab") as file:
        file.write(bytes(8))
    Path("out").rename("away")
    with pytest.raises(FileNotFoundError):
        mirror.copy()
    Path("away").rename("out")
    mirror.copy()
    assert sorted(contents("out").values()) == sorted(contents("spool").values())
