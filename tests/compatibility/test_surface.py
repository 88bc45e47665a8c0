"""tests/fixtures/surface.txt lists exactly the commands, options, JSON keys, Python names and metrics on offer."""

import enum
import inspect
import json
import re
import subprocess
import sys
import typing
import urllib.request

import iostall
from tests.compatibility.golden_files import GOLDEN, HINT, REGENERATE, command_of
from tests.compatibility.product import IOSTALL, ROOT, commands

SURFACE = ROOT / "tests/fixtures/surface.txt"
KEYED_BY_DATA = (".phases", ".node_bytes_per_second", ".disk_bytes_per_second")
PUBLIC_SPECIAL_METHODS = ("__enter__", "__exit__")


def command_lines():
    for name, command in commands():
        yield name
        for parameter in command.params:
            for option in parameter.opts + parameter.secondary_opts:
                yield f"{name} {option}"
            default = parameter.default
            if isinstance(default, enum.Enum):
                default = default.value
            if default:
                yield f"{name} {parameter.opts[0]} (default {default})"


def json_keys(value, name):
    if isinstance(value, list):
        for item in value:
            yield from json_keys(item, f"{name}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            if key.isdigit() or name.endswith(KEYED_BY_DATA):
                key = "*"
            yield f"{name}.{key}"
            yield from json_keys(item, f"{name}.{key}")


def json_lines():
    """From the golden files, which test_golden_json.py compares with the commands' output."""
    for path in GOLDEN.glob("*.json"):
        yield from json_keys(json.loads(path.read_text()), command_of(path.stem))


def signature(function):
    """Without annotations, which name private types and print differently in each Python."""
    parameters = inspect.signature(function).parameters.values()
    plain = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return str(inspect.Signature(plain))


def member_lines(cls, name):
    for member_name, member in inspect.getmembers(cls):
        if member_name.startswith("_") and member_name not in PUBLIC_SPECIAL_METHODS:
            continue
        if inspect.isfunction(member):
            yield f"{name}.{member_name}{signature(member)}"
        else:
            yield f"{name}.{member_name}"


def python_lines():
    for name in iostall.__all__:
        value = getattr(iostall, name)
        yield f"iostall.{name}"
        if inspect.isfunction(value):
            yield f"iostall.{name}{signature(value)}"
        elif not issubclass(value, Exception):
            yield f"iostall.{name}{signature(value.__init__)}"
            yield from member_lines(value, f"iostall.{name}")
    saved = typing.get_type_hints(iostall.Checkpointer.save)["return"]
    yield from member_lines(saved, "iostall.Checkpointer.save()")


def metric_lines():
    command = [sys.executable, "-m", "tests.compatibility.metric_names"]
    return subprocess.check_output(command, cwd=ROOT, text=True, timeout=120).split()


def test_the_surface_is_as_listed():
    offered = {*command_lines(), *json_lines(), *python_lines(), *metric_lines()}
    if REGENERATE:
        SURFACE.write_text("".join(f"{line}\n" for line in sorted(offered)))
    listed = set(SURFACE.read_text().splitlines())
    assert {"lost": sorted(listed - offered), "new": sorted(offered - listed)} == {"lost": [], "new": []}, HINT


def test_a_scrape_serves_the_listed_metric_names():
    with subprocess.Popen([*IOSTALL, "watch", "--listen", "0"], stderr=subprocess.PIPE, text=True) as watch:
        try:
            addresses = (re.search(r"127\.0\.0\.1:\d+", line) for line in watch.stderr)
            address = next(filter(None, addresses))[0]
            without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with without_proxy.open(f"http://{address}/metrics", timeout=60) as response:
                page = response.read().decode()
        finally:
            watch.terminate()
    served = set(re.findall(r"^# TYPE (iostall_\w+)", page, re.MULTILINE))
    assert {"iostall_build_info", "iostall_source_status"} <= served
    assert served <= set(SURFACE.read_text().splitlines())
