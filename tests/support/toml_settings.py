"""Reads a matrix configuration from text."""

from pathlib import Path

from iostall.bench.config import build_config
from iostall.formats import settings


def read(data):
    Path("m.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return build_config([("m.toml", settings.read_file(Path("m.toml")))])
