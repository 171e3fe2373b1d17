import random
import string

import pytest

from callwarden.detection.memo import AccessMemo, MemoTable
from callwarden.detection.pipeline import Pipeline
from callwarden.detection.policy import Policy
from callwarden.events.vocabulary import Vocabulary
from tests.support.access_scripts import GATEWAY, JOB, WEB_REQUEST, build_batch, create_bundle, list_detections

RULE = '[[rule]]\nid = "meter"\nsummary = "read a meter"\noperation = ["read"]\n'
# Each has a neighbour that differs only in digits, and that a rule or the baseline treats differently.
TARGETS = (
    *("/srv/a.p12", "/srv/a.p13", "/root/.ssh/id_ed25519", "/root/.ssh/id_ed25518", "/lib64/a.so", "/lib65/a.so"),
    *("/usr/lib32/a", "/usr/lib33/a", "/dev/ttyS0", "/dev/ttyS1", "/dev/FTWDT101", "/dev/FTWDT102", "/proc/1/mem"),
    *("/var/lib/meter/1.csv", "/var/lib/meter/2.csv", "/tmp/1", "/tmp/2", "/var/log/1.log", "a1.p12", "a1.p11"),
    *("/data/a", "/data/b", "/data/a.key", "/data/a.pyc", "/data/etc/shadow", "/data/7/a", "/dev/shm/a", "/dev/a"),
)
ENDPOINTS = ("tcp://10.0.1.10:23", "tcp://10.0.1.10:24", "tcp://10.0.1.11:8883", "tcp://10.0.1.10:8883")


def generate_script(rng):
    steps = []
    for start in rng.choices([GATEWAY, JOB, WEB_REQUEST, "run /tmp/1", "run /tmp/2", "run /bin/cat"], k=40):
        steps.append(start)
        for operation in rng.choices(["read", "read", "write", "delete", "rename", "chmod", "connect"], k=6):
            target = rng.choice(ENDPOINTS if operation == "connect" else TARGETS)
            steps.append(f"{operation} {target} {rng.choice(['', '', '', 'error=ENOENT', 'detail=directory'])}")
        steps += ["exit"] * start.count("run ")
    return ";".join(steps)


@pytest.mark.parametrize("seed", range(5))
def test_memos_change_no_detection(seed, monkeypatch):
    known = "read /srv/a.p1{0..9}; read /srv/{1..9}x; write /dev/ttyS0; write /var/lib/meter/7.csv"
    busy_directories = "".join(f"; read /data/{name}; read /dev/{name}" for name in string.ascii_letters)
    bundle = create_bundle(
        f"{GATEWAY}; {known}; connect tcp://10.0.1.10:8883{busy_directories}", f"{JOB}; read /lib65/a.so; read /data/a"
    )
    script = generate_script(random.Random(seed))
    actual = list_detections(script, bundle)
    monkeypatch.setattr(MemoTable, "find_memos", lambda _, events: [AccessMemo() for _ in events])
    assert actual == list_detections(script, bundle)
    assert len(actual) > 50


@pytest.mark.parametrize(
    "condition",
    [
        'target = ["/srv/meter-7"]',
        'target = ["/srv/*[7-8]"]',
        'target = ["/srv/meter-[!0-69]"]',
        'target = ["/srv/*"]\nexcept_target = ["*6", "*9"]',
        'cases = [{ target = ["*-7"] }]',
    ],
)
def test_rule_distinguishes_paths_that_differ_in_a_digit(condition):
    script = f"{JOB}; read /srv/meter-6; read /srv/meter-7; read /srv/meter-9"
    assert [each.target for each in list_detections(script, policy=Policy.parse(RULE + condition))] == ["/srv/meter-7"]


def test_directory_that_one_service_may_read_hides_no_secret_and_no_other_service():
    reads = "".join(f"; read /data/{name}" for name in string.ascii_letters)
    bundle = create_bundle(GATEWAY + reads, f"{JOB}; read /data/new")
    script = "read /data/new; read /data/other; read /data/server.key; exit"
    detections = list_detections(f"{GATEWAY}; {script}; {JOB}; {script}", bundle, policy=Policy(disabled_rules=["*"]))
    assert {(each.service, each.target) for each in detections} == {
        ("/opt/gateway", "/data/server.key"),
        ("/etc/jobs/nightly", "/data/server.key"),
        ("/etc/jobs/nightly", "/data/other"),
    }


def test_new_policy_and_new_model_apply_to_a_repeated_access():
    vocabulary = Vocabulary()
    script = f"{GATEWAY}; write /srv/a/1; read /srv/b/1; exit"
    pipeline = Pipeline(create_bundle(script), vocabulary)

    def list_rules():
        verdicts = pipeline.scan([build_batch(script, vocabulary)])
        return {detection.rule for verdict in verdicts for detection in verdict.detections}

    assert list_rules() == set()
    pipeline.policy = Policy.parse(RULE + 'target = ["/srv/*"]')
    assert list_rules() == {"meter"}
    pipeline.replace_model(create_bundle(f"{GATEWAY}; read /srv/b/1"))
    assert list_rules() == {"meter", "new_write"}
