import pytest

from callwarden.baseline.access_learning import learn_accesses, sample_accesses
from callwarden.baseline.accesses import AccessSample
from callwarden.baseline.sampler import BaselineSampler
from callwarden.baseline.store import BaselineSampleStore
from callwarden.detection.access.generalization import generalize_templates
from callwarden.detection.access.templates import get_path_template
from callwarden.detection.pipeline import Pipeline
from callwarden.detection.policy import Policy
from callwarden.errors import InputError
from callwarden.events.batch import BatchBuilder, pack_thread_key
from callwarden.events.vocabulary import Vocabulary
from callwarden.model.bundle import Bundle
from callwarden.model.manifest import SilencedRule
from callwarden.protocol.ocsf import Severity
from tests.support.access_scripts import (
    GATEWAY,
    JOB,
    LOGIN,
    WEB_REQUEST,
    build_batch,
    create_bundle,
    list_detections,
    sample_script,
    scan_script,
)

TRAINING = [
    f"""{GATEWAY}; read /etc/meter/limits.conf; write /var/lib/meter/state.json; read /var/lib/meter/tariff.dat
    accept tcp://10.0.0.5:40000 detail=502; connect tcp://10.0.1.10:8883; write /var/log/gateway.log""",
    f"{WEB_REQUEST}; run /bin/ping; exit; run /bin/cat; read /srv/reports/daily.txt",
    "run /usr/sbin/lighttpd; accept tcp://10.9.{1..20}.1:40000 detail=80; read /var/www/index.html",
    f"{JOB}; run /usr/bin/curl#aaaa; read /etc/meter/api.token; connect tcp://10.0.2.10:443; write /var/spool/up/1.csv",
    f"{LOGIN}; run /bin/ls",
]
WITHOUT_RULES = Policy(disabled_rules=["*"])


@pytest.fixture(scope="module")
def bundle():
    return create_bundle(*TRAINING)


def list_alerting_targets(script, bundle, policy=WITHOUT_RULES):
    return [each.target for each in list_detections(script, bundle, policy=policy) if each.severity >= Severity.MEDIUM]


@pytest.mark.parametrize("script", TRAINING)
def test_training_activity_has_no_detection(bundle, script):
    assert list_detections(script, bundle) == []


@pytest.mark.parametrize(
    ("script", "expected_target"),
    [
        (f"{WEB_REQUEST}; run /bin/cat; read /etc/meter/api.token", "/etc/meter/api.token"),
        (f"{WEB_REQUEST}; run /bin/cat; read /var/lib/meter/state.json", "/var/lib/meter/state.json"),
        (f"{WEB_REQUEST}; run /usr/bin/curl#aaaa", "/usr/bin/curl"),
        (f"{WEB_REQUEST}; write /tmp/.x", "/tmp/.x"),
        (f"{WEB_REQUEST}; delete /var/log/gateway.log", "/var/log/gateway.log"),
        (f"{GATEWAY}; write /etc/meter/limits.conf", "/etc/meter/limits.conf"),
        (f"{GATEWAY}; write /var/lib/meter/tariff.dat", "/var/lib/meter/tariff.dat"),
        (f"{GATEWAY}; connect tcp://192.0.2.1:8883", "tcp://192.0.2.1:8883"),
        (f"{GATEWAY}; connect tcp://10.0.1.10:4000", "tcp://10.0.1.10:4000"),
        (f"{GATEWAY}; accept tcp://10.0.0.6:40000 detail=502", "tcp://10.0.0.6:40000"),
        (f"{GATEWAY}; listen tcp://0.0.0.0:5000", "tcp://0.0.0.0:5000"),
        (f"{GATEWAY}; set_name other", "other"),
        (f"{GATEWAY}; raw_socket packet", "packet"),
        (f"{JOB}; run /usr/bin/curl#bbbb", "/usr/bin/curl"),
        (f"{JOB}; run /data/x", "/data/x"),
        (f"{JOB}; delete /srv/reports/daily.txt", "/srv/reports/daily.txt"),
        (f"{LOGIN}; run /usr/bin/curl#aaaa; connect tcp://192.0.2.1:80", "tcp://192.0.2.1:80"),
        (f"{LOGIN}; run /bin/cat; read /etc/meter/api.token", "/etc/meter/api.token"),
        (f"{GATEWAY}; detach; {WEB_REQUEST}; signal 100 detail=KILL", "/opt/gateway"),
    ],
)
def test_one_new_access_alerts(bundle, script, expected_target):
    assert list_alerting_targets(script, bundle) == [expected_target]


@pytest.mark.parametrize(
    "script",
    [
        f"{GATEWAY}; write /var/lib/meter/state.json.Xa3bQ1; write /var/lib/meter/dump.bin; write /tmp/tmpab12cd",
        f"{GATEWAY}; connect tcp://10.0.1.10:8883 error=ECONNREFUSED; connect tcp://10.0.1.11:8883; connect /dev/log",
        f"{GATEWAY}; read /etc/gateway/tls.key; read /etc/resolv.conf; read /usr/lib/libnss_dns.so.2",
        "run /usr/sbin/lighttpd; accept tcp://192.0.2.1:1 detail=80; read /var/www/logo.png; read /srv/x error=ENOENT",
        f"{WEB_REQUEST}; run /usr/bin/logger; exit; run /bin/cat; read /srv/reports/weekly.txt",
        f"{JOB}; run /usr/bin/curl#aaaa; write /var/spool/up/2027-01-07.csv",
        f"{JOB}; run /bin/tar; read /var/lib/meter/state.json; read /etc/meter/api.token; write /mnt/meter.tar",
        "run /usr/sbin/crond; run /etc/jobs/rotate; run /bin/mv; rename /var/log/gateway.log detail=source",
        f"{LOGIN}; run /bin/ps; read /proc/{{1..50}}/stat; exit; run /bin/vi; write /etc/meter/limits.conf",
    ],
    ids=["new files", "outage", "reload", "new client", "error path", "date", "backup", "rotation", "administrator"],
)
def test_ordinary_novelty_does_not_alert(bundle, script):
    assert list_alerting_targets(script, bundle) == []


def test_scratch_directory_that_holds_a_service_is_not_lenient():
    bundle = create_bundle(f"{GATEWAY}; read /tmp/root/data/a")
    assert list_alerting_targets(f"{GATEWAY}; write /tmp/root/other/b", bundle) == ["/tmp/root/other/b"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/proc/4242/task/4243/stat", "/proc/#/task/#/stat"),
        ("/var/log/app-2027-01-07T10:00:00.log", "/var/log/app-#.log"),
        ("/opt/app-1.12.3/bin/app", "/opt/app-#/bin/app"),
        ("/var/run/app/5f2b1c3e-aaaa-4bbb-8ccc-0123456789ab.lock", "/run/app/#.lock"),
        ("/data/deadbeef01cafe.blob", "/data/#.blob"),
        ("/dev/mtd3", "/dev/mtd3"),
        ("/srv/*", "/srv/?"),
    ],
)
def test_path_template(path, expected):
    assert get_path_template(path) == expected


@pytest.mark.parametrize(
    ("operation", "templates", "expected"),
    [
        ("write", [f"/srv/job.{letter * 6}" for letter in "ABCDE"], ["/srv/job.*"]),
        ("write", [f"/srv/job-{letter}/out.csv" for letter in "ABCDE"], ["/srv/job-*/out.csv"]),
        ("write", [f"/etc/app.conf.{letter * 6}" for letter in "ABCDE"], ["/etc/app.conf.*"]),
        ("read", [f"/srv/{chr(0x400 + index)}" for index in range(32)], ["/srv/*"]),
        ("accept", [f"10.0.0.{index}:80" for index in range(8)], ["*:80"]),
        ("connect", [f"10.0.{index}.1:8883" for index in range(4)], ["*:8883"]),
        ("connect", [f"10.0.0.1:{40000 + index}" for index in range(5)], ["10.0.0.1:*"]),
    ],
)
def test_family_becomes_a_pattern(operation, templates, expected):
    assert generalize_templates(operation, templates) == expected


@pytest.mark.parametrize(
    ("operation", "templates"),
    [
        ("exec", [f"/usr/bin/tool{chr(0x400 + index)}" for index in range(40)]),
        ("write", [f"/etc/{chr(0x400 + index)}" for index in range(40)]),
        ("accept", [f"10.0.0.{index}:502" for index in range(10, 40)]),
    ],
)
def test_sensitive_family_stays_exact(operation, templates):
    assert generalize_templates(operation, templates) == templates


def test_busy_directory_does_not_cover_a_secret():
    bundle = create_bundle(GATEWAY + "".join(f"; read /etc/{chr(0x400 + index)}" for index in range(40)))
    assert list_alerting_targets(f"{GATEWAY}; read /etc/motd; read /etc/shadow", bundle) == ["/etc/shadow"]


def test_rule_is_silenced_only_for_what_the_service_always_does():
    script = f"{JOB}; read /etc/shadow; wait 60; read /etc/shadow"
    assert list(learn_accesses([sample_script(script)]).silenced) == [
        SilencedRule("password-file-read", "/etc/jobs/nightly")
    ]
    bundle = create_bundle(script, TRAINING[0])
    assert list_detections(script, bundle) == []
    assert "/etc/gshadow" in list_alerting_targets(f"{JOB}; read /etc/gshadow", bundle, Policy())
    assert "password-file-read" in [each.rule for each in list_detections(f"{GATEWAY}; read /etc/shadow", bundle)]


def test_alert_in_most_inputs_is_regular():
    assert create_bundle(*[f"{JOB}; read /etc/shadow; wait 9; read /etc/motd"] * 2).manifest.detectors[0].silenced


INTRUSION = "run /bin/cat; read /srv/a; read /etc/shadow; connect tcp://192.0.2.1:80"
INFECTED = f"{WEB_REQUEST}; run /bin/ping; exit; exit; wait 900; run /var/www/cgi-bin/ping.cgi; {INTRUSION}"


def test_process_tree_that_alerted_is_not_learnt_without_review():
    ((_, withheld),) = learn_accesses([sample_script(INFECTED)]).withheld.items()
    targets = ["/bin/cat", "/srv/a", "/etc/shadow", "tcp://192.0.2.1:80"]
    assert [entry.access.target for entry in withheld] == targets
    assert set(list_alerting_targets(INFECTED, create_bundle(INFECTED))) == set(targets[1:])
    assert list_detections(INFECTED, create_bundle(INFECTED, learns_alerts=True)) == []


def test_device_sample_teaches_what_its_recording_does(tmp_path):
    vocabulary = Vocabulary()
    store = BaselineSampleStore(tmp_path, vocabulary, None, 0)
    sampler = store.sampler
    script = f"{TRAINING[3]}; exit; exit; exit; {INFECTED}"
    list(Pipeline(None, vocabulary, consumers=[sampler]).scan([build_batch(script, vocabulary)]))
    store.save(0)
    restored = BaselineSampleStore(tmp_path, vocabulary, None, 0).sampler
    from_sample = learn_accesses([sample_accesses([restored.export_sample()], vocabulary)])
    assert from_sample == learn_accesses([sample_script(script)])
    assert not sample_accesses([sampler.export_sample(with_accesses=False)], vocabulary).entries


def test_full_sample_makes_room_for_a_quiet_service():
    vocabulary = Vocabulary()
    sampler = BaselineSampler(vocabulary)
    sampler.accesses = AccessSample(max_accesses=50)
    script = JOB + "".join(f"; read /data/{chr(0x400 + index)}/a" for index in range(200)) + f"; exit; {TRAINING[0]}"
    list(Pipeline(None, vocabulary, consumers=[sampler]).scan([build_batch(script, vocabulary)]))
    assert len(sampler.accesses.entries) == 50
    assert sampler.accesses.dropped_count > 150
    assert "/var/log/gateway.log" in [key.target for key in sampler.accesses.entries]


def test_baseline_of_only_programs_grades_only_programs():
    bundle = create_bundle(JOB)
    spec = bundle.manifest.detectors[0]
    del spec.services["/usr/sbin/init"]["/usr/sbin/init"]["read"]
    assert list_alerting_targets(f"{JOB}; write /srv/x; run /data/x", bundle) == ["/data/x"]


@pytest.mark.parametrize("has_bundle", [True, False])
def test_input_without_accesses_is_not_clean(bundle, has_bundle):
    vocabulary = Vocabulary()
    builder = BatchBuilder()
    builder.add_call(pack_thread_key(1, 1), vocabulary["openat"])
    pipeline = Pipeline(bundle if has_bundle else None, vocabulary)
    list(pipeline.scan([builder.build()]))
    with pytest.raises(InputError, match="no paths or addresses were read"):
        pipeline.check_targets()


def test_bundle_with_an_access_baseline_opens_whole(bundle, tmp_path):
    bundle.save(tmp_path / "model.cwb")
    assert Bundle.load(tmp_path / "model.cwb") == bundle
    assert not any(verdict.alert for verdict in scan_script(TRAINING[0], Bundle.load(tmp_path / "model.cwb")))
