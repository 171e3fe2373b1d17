"""A tool's JSON Lines, as a container runtime or a log store keeps them."""

import json

import pytest

from callwarden.errors import InputError
from tests.support.helpers import parse_records
from tests.support.prerequisites import ROOT

TOOLS = ["auditbeat", "falco", "go-audit", "laurel", "tetragon", "tracee", "tracee-v1beta1"]


@pytest.fixture(params=TOOLS)
def lines(request):
    text = (ROOT / f"tests/sources/samples/jsonl-{request.param}.jsonl").read_text()
    return [line for line in text.splitlines(keepends=True) if line.startswith("{")]


@pytest.mark.parametrize(
    "prefix",
    ["2027-01-07T10:00:00.123456789Z stdout F ", "2027-01-07T10:00:00+01:00 stderr F ", "2027-01-07T10:00:00.1Z "],
)
def test_prefix_of_a_container_runtime_changes_nothing(lines, prefix):
    assert parse_records("".join(prefix + line for line in lines)) == parse_records("".join(lines))


@pytest.mark.parametrize(("key", "convert"), [("log", str), ("message", str), ("_raw", str), ("_source", json.loads)])
def test_wrapped_objects_are_refused_with_the_key(lines, key, convert):
    with pytest.raises(InputError, match=rf"wraps the output of .*`jq -rc \.{key} FILE`"):
        parse_records("".join(json.dumps({"id": 1, key: convert(line)}) + "\n" for line in lines))


def test_own_object_may_have_a_message():
    records, _ = parse_records('{"pid": 7, "call": "read", "message": "{\\"size\\": 3}"}')
    assert records == [(7, "read")]
