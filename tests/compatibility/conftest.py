from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.compatibility.golden_files", "tests.compatibility.product")


@pytest.fixture
def golden(request):
    """The golden file that is named after the test."""
    from tests.compatibility.golden_files import GoldenFile

    return GoldenFile(request.node.name.removeprefix("test_"))


@pytest.fixture
def dataset():
    """A folder of 40 files of 1,000 bytes."""
    folder = Path("data")
    folder.mkdir()
    for number in range(40):
        (folder / f"{number:02}.bin").write_bytes(bytes([number]) * 1000)
    return folder
