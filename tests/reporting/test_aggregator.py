import math
import weakref
from functools import cache

import pytest

from callwarden.detection.score import Explanation
from callwarden.detection.severity import compute_severity
from callwarden.detection.verdict import Verdict
from callwarden.events.process import Process
from callwarden.model.scores import score_to_evidence
from callwarden.protocol.detections import Detection
from callwarden.protocol.ocsf import Activity, Severity, Subject
from callwarden.reporting.aggregator import MAX_INDEX_KEYS, FindingAggregator
from callwarden.reporting.scheduler import IMMEDIATE_REVISIONS_PER_SECOND, MAX_IMMEDIATE_REVISIONS


@cache
def get_process(pid, parent, program):
    return Process(pid, "log", pid, parent, program or f"/bin/{pid}")


def create_verdict(pid, alert_count=1, final=False, parent=1, program=None, bigram="a > b", score=0.8, operation=None):
    detection = Detection("baseline", "unseen_bigram", operation, bigram, alert_count)
    label = "anomaly" if alert_count else "benign"
    explanations = [Explanation(1, lambda: [detection])]
    process = get_process(pid, parent, program)
    severity = compute_severity(score_to_evidence(score), 1.0)
    return Verdict(
        process, 10 * alert_count, label, score, bool(alert_count), final, alert_count, explanations, severity
    )


@pytest.fixture
def aggregator():
    return FindingAggregator()


def report(aggregator, now, *verdicts):
    """Returns the activity, uid and alert count of each finding that is due."""
    for verdict in verdicts:
        aggregator.add_verdict(verdict, now)
    return [(activity, finding.uid, finding.alert_count) for activity, finding in aggregator.pop_due_findings(now)]


def test_episode_is_one_finding_with_exponential_backoff(aggregator):
    changes = [change for now in range(1000) for change in report(aggregator, now, create_verdict(7, now + 1))]
    assert len({uid for _, uid, _ in changes}) == 1
    assert [activity for activity, _, _ in changes[:2]] == [Activity.CREATE, Activity.UPDATE]
    assert len(changes) < 12
    assert report(aggregator, math.inf)[0][2] == 1000


def test_new_detection_is_sent_without_backoff(aggregator):
    for now in range(100):
        report(aggregator, now, create_verdict(7, now + 1))
    assert report(aggregator, 100, create_verdict(7, 101, bigram="c > d"))


def test_new_target_is_sent_at_once_and_a_new_bigram_after_a_second(aggregator):
    report(aggregator, 0, create_verdict(7))
    assert report(aggregator, 0.1, create_verdict(7, 2, bigram="/etc/shadow", operation="read"))
    assert not report(aggregator, 0.2, create_verdict(7, 3, bigram="c > d"))
    assert report(aggregator, 1.1)


def test_flood_of_new_targets_has_a_bounded_rate_and_loses_none(aggregator):
    process_count = 20
    revision_count = 0
    for step in range(20):
        now = 100 + step / 20
        for pid in range(2, 2 + process_count):
            aggregator.add_verdict(create_verdict(pid, step + 1, bigram=f"/{step}", operation="read"), now)
        revision_count += sum(activity is Activity.UPDATE for activity, _ in aggregator.pop_due_findings(now))
    assert MAX_IMMEDIATE_REVISIONS <= revision_count <= MAX_IMMEDIATE_REVISIONS + IMMEDIATE_REVISIONS_PER_SECOND
    findings = [finding for _, finding in aggregator.pop_due_findings(now + 1)]
    assert [len(finding.detections) for finding in findings] == [20] * process_count


def test_alert_after_the_episode_timeout_is_a_new_finding(aggregator):
    ((_, first_uid, _),) = report(aggregator, 0, create_verdict(7))
    assert report(aggregator, 700, create_verdict(7)) == []
    ((activity, second_uid, alert_count),) = report(aggregator, 701, create_verdict(7, 2))
    assert (activity, alert_count) == (Activity.CREATE, 1)
    assert first_uid != second_uid


def test_unchanged_verdict_is_not_sent_again(aggregator):
    report(aggregator, 0, create_verdict(7))
    assert report(aggregator, 5, create_verdict(7, final=True)) == []


def test_retracted_alert_closes_its_finding(aggregator):
    report(aggregator, 0, create_verdict(7))
    assert report(aggregator, 5, create_verdict(7, 0, final=True, score=0.2))[0][0] == Activity.CLOSE


def test_burst_of_children_is_one_finding(aggregator):
    for pid in range(100, 300):
        aggregator.add_verdict(create_verdict(pid, final=True, parent=50, program=f"/tmp/{pid % 2}"), 0)
    ((_, finding),) = aggregator.pop_due_findings(0)
    assert (finding.subject, finding.parent_pid, finding.process_count) == (Subject.CHILDREN, 50, 200)
    assert finding.programs == {"/tmp/0": 100, "/tmp/1": 100}


def test_children_of_pid_1_are_not_merged(aggregator):
    assert len(report(aggregator, 0, create_verdict(7), create_verdict(8))) == 2


def test_jobs_of_one_scheduler_are_not_merged(aggregator):
    verdicts = [create_verdict(pid, parent=70) for pid in (71, 72)]
    for verdict in verdicts:
        verdict.process.inherit_lineage(get_process(70, 1, "/usr/sbin/cron"))
    assert len(report(aggregator, 0, *verdicts)) == 2


def collect_findings(aggregator, verdicts, now=0):
    for verdict in verdicts:
        aggregator.add_verdict(verdict, now)
    return [finding for _, finding in aggregator.pop_due_findings(math.inf)]


@pytest.mark.parametrize("firmware_changed", [True, False])
def test_baseline_mismatch_is_reported_once_and_absorbs_no_alert(aggregator, firmware_changed):
    aggregator.firmware_changed = firmware_changed
    findings = collect_findings(aggregator, map(create_verdict, range(2, 100)))
    assert [finding.subject for finding in findings].count(Subject.BASELINE) == 1
    own = {(*finding.programs, finding.severity) for finding in findings if finding.subject is Subject.PROCESS}
    assert own == {(f"/bin/{pid}", Severity.HIGH) for pid in range(2, 100)}


def test_runs_of_one_program_share_a_finding_under_a_baseline_mismatch(aggregator):
    aggregator.firmware_changed = True
    findings = collect_findings(aggregator, [create_verdict(pid, final=True, program="/bin/a") for pid in range(2, 99)])
    assert [(finding.subject, finding.process_count) for finding in findings][1:] == [(Subject.PROCESS, 97)]


def test_flood_of_distinct_programs_is_reported_and_not_retained(aggregator):
    references = []
    for pid in range(2, 2 + 4 * MAX_INDEX_KEYS):
        aggregator.add_verdict(create_verdict(pid, final=True), 0)
        findings = [finding for _, finding in aggregator.pop_due_findings(0) if finding.subject is Subject.PROCESS]
        references += map(weakref.ref, findings)
    assert len(references) == 4 * MAX_INDEX_KEYS
    assert sum(reference() is not None for reference in references) <= MAX_INDEX_KEYS


def test_programs_from_one_shell_are_no_baseline_mismatch(aggregator):
    findings = [collect_findings(aggregator, [create_verdict(pid, parent=50)], now=60 * pid) for pid in range(2, 9)]
    assert [finding.subject for (finding,) in findings] == [Subject.PROCESS] * 7


def test_program_limit_starts_a_new_finding(aggregator):
    findings = collect_findings(aggregator, [create_verdict(pid, parent=50) for pid in range(100, 140)])
    assert [len(finding.programs) for finding in findings] == [16, 16, 8]
    assert [finding.previous_uid for finding in findings] == [None, findings[0].uid, findings[1].uid]


def test_detection_limit_starts_a_new_finding_for_accesses(aggregator):
    verdicts = [create_verdict(7, index + 1, bigram=f"/etc/{index}", operation="read") for index in range(70)]
    targets = [
        each.target for finding in collect_findings(aggregator, verdicts) for each in finding.detections.values()
    ]
    assert targets == [f"/etc/{index}" for index in range(70)]


def test_detection_limit_evicts_the_oldest_ngram_and_counts_it(aggregator):
    (finding,) = collect_findings(aggregator, [create_verdict(7, index + 1, bigram=str(index)) for index in range(70)])
    assert ([each.target for each in finding.detections.values()][-1], finding.omitted_detection_count) == ("69", 38)


def test_alert_after_maintenance_has_its_own_severity(aggregator):
    aggregator.in_maintenance = True
    (during,) = collect_findings(aggregator, [create_verdict(7)])
    aggregator.in_maintenance = False
    (after,) = collect_findings(aggregator, [create_verdict(7, 2)], now=1)
    assert (during.severity, after.severity, len(after.detections)) == (Severity.LOW, Severity.HIGH, 1)


def test_finding_of_an_ended_process_is_freed(aggregator):
    (finding,) = map(weakref.ref, collect_findings(aggregator, [create_verdict(7, final=True)]))
    aggregator.add_verdict(create_verdict(8), 20)
    assert finding() is None


def test_alerts_during_maintenance_are_merged(aggregator):
    aggregator.in_maintenance = True
    assert [alert_count for _, _, alert_count in report(aggregator, 0, create_verdict(7), create_verdict(8))] == [2]
