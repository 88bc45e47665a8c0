import json

import pytest

from iostall.pacing.agent_protocol import NewerProtocolError, decode, encode

UPDATE = {"root": "/local", "steps": [[0.5, None, 0.0]], "hurry": False}


def test_a_message_is_one_line_with_its_version():
    line = encode(UPDATE)
    assert line.index(b"\n") == len(line) - 1
    assert json.loads(line) == {**UPDATE, "version": 1}
    assert decode(line) == UPDATE


def test_a_message_without_a_version_is_version_1():
    assert decode(json.dumps(UPDATE).encode()) == UPDATE


def test_a_newer_version_is_refused_with_the_remedy():
    with pytest.raises(NewerProtocolError, match=r"versions 1 and 2.*restart the agent"):
        decode(b'{"version": 2}')


@pytest.mark.parametrize(
    ("line", "cause"), [(b"[]", "JSON object"), (b'{"version": "1"}', "whole number"), (b"{", "Expecting")]
)
def test_what_is_no_message_is_refused(line, cause):
    with pytest.raises(ValueError, match=cause):
        decode(line)
