"""Filters, order and exports."""

import csv
import io
import json
import random
import time

import pytest

from callwarden_fleet.registry import devices, findings, ingest, revisions, summary_table, triage
from callwarden_fleet.registry.search import FindingQuery, Selection, select_findings
from callwarden_fleet.registry.summary_table import SummaryCache
from tests.support.console_client import extract_finding_ids
from tests.support.registry_messages import create_access_finding, create_finding, ingest_message, revise_finding


@pytest.fixture
def populated(database):
    """Findings 1 to 4, of which 3 is resolved."""
    now = time.time()
    merged = revise_finding(create_finding(1, "/bin/sh"), programs={"/bin/sh": 1, "/bin/Ünzip": 1})
    with database:
        ingest_message(database, "health", {"state": "x", "session": "x", "beat": 1, "group": "east"}, "meter-10")
        ingest_message(database, "finding", create_access_finding(1, "/bin/cat", severity=5), "meter-1", now - 7200)
        ingest_message(database, "finding", create_access_finding(1, "/bin/catman", "/a_%", 3), "meter-10", now)
        ingest_message(database, "finding", create_access_finding(2, "/bin/cat"), "meter-10", now)
        ingest_message(database, "finding", merged, "meter-1", now - 60)
        triage.set_status(database, [3], "resolved")
    return database


@pytest.mark.parametrize(
    ("parameters", "expected_ids"),
    [
        ("", [1, 4, 2]),
        ("status=all", [1, 3, 4, 2]),
        ("status=resolved", [3]),
        ("device=meter-1", [1, 4]),
        ("group=east", [2]),
        ("program=cat", [1, 2]),
        ('program="/bin/cat"', [1]),
        ("program=ünzip", [4]),
        ("target=shadow", [1]),
        ("target=_%25", [2]),
        ("severity=high", [1, 4]),
        ("since=1h", [4, 2]),
        ("until=1h&since=2020-01-01", [1]),
        ("q=T1003+meter-10", [2]),
        ("q=password+hashes:+read+/etc/shadow", [1]),
        ("q=unlike+never+before:+connect", [4]),
        ("q=lighttpd+nothing", []),
        ("entry=1&status=all", [3]),
    ],
)
def test_url_filters_and_orders_findings(populated, client, parameters, expected_ids):
    assert extract_finding_ids(client.get(f"/findings?{parameters}")) == expected_ids


def test_search_finds_a_uid(populated):
    assert select_findings(populated, FindingQuery(text=findings.get_finding(populated, 2).uid)).list_ids() == [2]


def test_finding_that_grows_moves_to_the_top(database):
    growing = create_finding(1)
    for now, message in enumerate([growing, create_finding(2), revise_finding(growing) | {"count": 2}]):
        ingest_message(database, "finding", message, now=now)

    assert select_findings(database, FindingQuery()).list_ids() == [1, 2]
    assert [record.id for record in findings.list_changed_findings(database, after_change=1)] == [2, 1]


def test_cached_table_follows_additions_revisions_statuses_and_evictions(database, monkeypatch):
    monkeypatch.setattr(revisions, "MAX_FINDINGS_PER_DEVICE", 8)
    monkeypatch.setattr(summary_table, "_BATCH_SIZE", 3)
    rng = random.Random(0)
    cache = SummaryCache()
    sent = []
    for step in range(150):
        if sent and rng.random() < 0.3:
            device_id, message = rng.choice(sent[-6:])
            sent.append((device_id, revise_finding(message, program=f"/bin/{rng.randrange(4)}")))
        else:
            message = create_access_finding(1, f"/bin/{rng.randrange(4)}", severity=rng.randint(3, 5))
            sent.append((rng.choice("abc"), message))
        ingest_message(database, "finding", sent[-1][1], sent[-1][0], now=step // 3)
        triage.set_status(database, [rng.randint(1, step + 1)], rng.choice(triage.OPERATOR_STATUSES))
        if step % 7:
            continue
        selection = Selection(cache.read_table(database)).filter_values("status", ["open"])
        records = [each for each in findings.list_findings_after(database, 0) if each.status == "open"]
        records.sort(key=lambda each: (each.severity, each.updated_time, each.id), reverse=True)

        assert selection.list_ids(2, 5) == [each.id for each in records[2:7]]
        assert selection.count_groups() == len({each.group_id for each in records})
        for group in selection.list_groups(0, 3):
            members = [each for each in records if each.group_id == group.group_id]
            assert (group.finding_count, group.severity) == (len(members), members[0].severity)
            assert group.device_count == len({each.device_id for each in members})


def test_json_lines_have_the_operators_status_and_the_verified_device(populated, client):
    lines = client.get("/findings.jsonl?group=east&status=all").text.splitlines()

    exported = [(each["device"]["uid"], each["status_id"]) for each in map(json.loads, lines)]

    assert exported == [("meter-10", 4), ("meter-10", 1)]


def test_indented_finding_with_an_unknown_key_is_exported_as_one_line(database, client):
    payload = json.dumps(create_access_finding(1, "/bin/\u2028"), indent=2).replace("{", '{"other": 1e999,', 1)
    with database:
        devices.register_device(database, "a")
        ingest.ingest_message(database, "a", "finding", payload.encode(), 0)

    (line,) = client.get("/findings.jsonl").text.splitlines()

    assert json.loads(line)["unmapped"]["program"] == "/bin/\u2028"


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("007", "'007"),
        ('a";=1', "a\";'=1"),
        ("a,b\r\n-1", "a,b\\r\\n-1"),
    ],
)
def test_text_stays_text_in_csv(database, client, program, expected):
    with database:
        ingest_message(database, "finding", create_access_finding(1, program))

    (row,) = csv.DictReader(io.StringIO(client.get("/findings.csv").text))

    assert (row["programs"], row["severity"], row["targets"]) == (expected, "high", "/etc/shadow")
