"""Compares a command's JSON with its file in golden/. A test's name, without `test_`, is its file's name."""

import functools
import json
import math
import os
from pathlib import Path

from tests.compatibility.product import ROOT

GOLDEN = Path(__file__).with_name("golden")
REGENERATE = os.environ.get("IOSTALL_REGENERATE") == "1"
HINT = "If the change is intended, run: IOSTALL_REGENERATE=1 .venv/bin/python -m pytest tests/compatibility"

# The wording of these is not part of the interface, so only the presence of each sentence is compared.
PROSE_KEYS = {
    "action",
    "assumption",
    "assumptions",
    "title",
    "caveats",
    "evidence",
    "missing",
    "note",
    "notes",
    "problems",
    "reason",
    "remedy",
    "summary",
}
# Objects whose keys depend on the machine or on what was measured. All their values have one shape.
MAPPING_KEYS = {
    "blocked_seconds_by_operation",
    "disk_bytes_per_second",
    "interfaces",
    "intervals",
    "node_bytes_per_second",
    "phases",
    "pressure_fractions",
    "span_seconds",
}
# A fingerprint leaves out whatever the machine does not tell.
UNCHECKED_KEYS = {"fingerprint"}


class GoldenFile:
    def __init__(self, name):
        self._path = GOLDEN / f"{name}.json"

    def assert_values(self, result, varying=()):
        """For a fixed input. Of the keys in `varying`, only the type is compared."""
        actual = _normalise(result, None, varying)
        if REGENERATE:
            self._write(actual)
        expected = self._read()
        assert _as_text(_forgive_rounding(actual, expected)) == _as_text(expected), HINT

    def assert_shape(self, result):
        """For a live measurement: the same keys and types.

        A null or an empty list matches any shape, since machines differ in what they can measure. So the test must
        also assert the values that every machine gives.
        """
        actual = _shape(result, None)
        if REGENERATE:
            known = self._read() if self._path.exists() else None
            self._write(_fill_unknown(actual, known))
        expected = self._read()
        assert _as_text(_fill_unknown(actual, expected)) == _as_text(_fill_unknown(expected, actual)), HINT

    def _read(self):
        return json.loads(self._path.read_text())

    def _write(self, value):
        self._path.write_text(_as_text(value))


def command_of(name):
    """The golden file `stage_fill` belongs to `stage fill`, and `report__imported` to `report`."""
    return name.partition("__")[0].replace("_", " ")


def _as_text(value):
    return json.dumps(value, indent=1, sort_keys=True) + "\n"


def _normalise(value, key, varying):
    if key in varying:
        return _shape(value, key)
    if isinstance(value, dict):
        return {name: _normalise(item, name, varying) for name, item in value.items()}
    if isinstance(value, list):
        return [_normalise(item, key, varying) for item in value]
    if isinstance(value, float) and key.endswith("unix_seconds"):
        return round(value)
    if isinstance(value, float):
        return float(f"{value:.8g}")
    if isinstance(value, str) and value and key in PROSE_KEYS:
        return "<text>"
    if isinstance(value, str):
        return value.replace(os.getcwd(), "<cwd>").replace(str(ROOT), "<repository>")
    return value


def _forgive_rounding(actual, expected):
    """Takes the expected float where the two are close. The last digits depend on the CPU and on NumPy's release."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: _forgive_rounding(item, expected.get(key)) for key, item in actual.items()}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(_forgive_rounding, actual, expected))
    if isinstance(actual, float) and isinstance(expected, float):
        return expected if math.isclose(actual, expected, rel_tol=1e-5, abs_tol=1e-9) else actual
    return actual


def _shape(value, key):
    """Replaces values by their types, and a list by one item that stands for all."""
    if value is None:
        return None
    if key in UNCHECKED_KEYS:
        return f"<{type(value).__name__}>"
    if isinstance(value, dict) and key in MAPPING_KEYS:
        return {"*": _common_shape(value.values())}
    if isinstance(value, dict):
        return {name: _shape(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_common_shape(value)]
    return {bool: "<boolean>", int: "<number>", float: "<number>", str: "<string>"}[type(value)]


def _common_shape(values):
    return functools.reduce(_fill_unknown, [_shape(value, None) for value in values], None)


def _fill_unknown(shape, other):
    """Returns `shape` with each null replaced by what `other` has in that place."""
    if shape is None:
        return other
    if isinstance(shape, dict) and isinstance(other, dict):
        return {key: _fill_unknown(item, other.get(key)) for key, item in shape.items()}
    if isinstance(shape, list) and isinstance(other, list):
        return [_fill_unknown(shape[0], other[0])]
    return shape
