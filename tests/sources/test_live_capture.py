"""Privileged tests. Each captures only a command or a cgroup of its own."""

import os
import platform
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from callwarden.diagnostics import drill
from callwarden.errors import CaptureError
from callwarden.events.accesses import Access
from callwarden.events.types import CounterSample, Exec, Exit, Fork
from callwarden.events.vocabulary import Vocabulary
from callwarden.sources.capture import ebpf
from callwarden.sources.capture.ebpf import EbpfCapture
from callwarden.sources.capture.scope import Scope
from callwarden_trainer.demo import samples
from tests.support import prerequisites
from tests.support.cgroups import WITH_TRACEFS, build_cgroup_command, create_cgroup
from tests.support.helpers import (
    COMMAND,
    assert_refused,
    filter_calls,
    parse_json_lines,
    parse_records,
    run_cli,
    start_process,
    wait_until,
)

AGENT_COMMAND = [*WITH_TRACEFS, *COMMAND]
BIN = os.path.realpath("/bin")
each_source = pytest.mark.parametrize("source", ["ebpf", "perf"])


@pytest.fixture(autouse=True)
def require_root():
    if os.geteuid():
        prerequisites.skip_missing("root, to capture calls")


@pytest.fixture
def cgroup():
    with create_cgroup("test") as directory:
        (directory / "child").mkdir()
        yield directory


@pytest.fixture
def unprivileged_command():
    return [prerequisites.require_program("setpriv"), "--bounding-set=-all", *COMMAND]


def build_python_command(code):
    return [sys.executable, "-ISc", code]


def record_command(directory, source, *command, flags=()):
    result = run_cli(
        "record", "-o", directory / "out", "--source", source, *flags, "--", *command, command=AGENT_COMMAND
    )
    assert result.returncode == 0, result.stderr
    (path,) = (directory / "out").iterdir()
    records, malformed_count = parse_records(path.read_bytes())
    assert malformed_count == 0
    return [(pid, record) for pid, record in records if not isinstance(record, CounterSample | Access)], result


def assemble_program(directory, code, *flags):
    if platform.machine() != "x86_64":
        pytest.skip("the test program is for x86-64")
    command = [
        prerequisites.require_program("gcc"),
        "-nostdlib",
        "-static",
        *flags,
        "-x",
        "assembler",
        "-",
        "-o",
        directory / "a",
    ]
    subprocess.run(command, input=f".globl _start\n_start: {code}\n", text=True, check=True)
    return directory / "a"


@each_source
def test_captured_calls_match_strace(source, tmp_path):
    command = ["/bin/ls", "-lR", prerequisites.ROOT / "firmware_profiles"]
    subprocess.run([prerequisites.require_program("strace"), "-o", tmp_path / "log", *command], capture_output=True)
    expected = [call for _, call in filter_calls(parse_records((tmp_path / "log").read_bytes())[0])]
    records, _ = record_command(tmp_path, source, *command)
    assert [call for _, call in filter_calls(records)] == expected[1:]  # capture starts as the exec ends


@each_source
def test_short_lived_processes_keep_their_program_and_parent(source, tmp_path):
    records, _ = record_command(tmp_path, source, "/bin/sh", "-c", "for i in 1 2 3 4 5; do /bin/true secret; done")
    shell_pid = records[0][0]
    events = [(pid, record) for pid, record in records if not isinstance(record, str)]
    children = [pid for pid, record in events if record == Fork(shell_pid)]
    assert len(children) == 5
    for child in children:
        _, program, end = (record for pid, record in events if pid == child)
        assert (program.program, end) == (f"{BIN}/true", Exit())
    assert "secret" not in str(records)


def test_probe_reports_scripts_and_users(tmp_path):
    (script := tmp_path / "shell_command").write_text("#!/bin/sh\ntrue\n")
    script.chmod(0o755)
    shell_command = f"{script} secret; /bin/sh -e {script} secret; setpriv --reuid 12345 /bin/true"
    records, _ = record_command(tmp_path, "ebpf", "/bin/sh", "-c", shell_command)
    programs = {(record.program, record.user) for _, record in records if isinstance(record, Exec)}
    assert {(str(script), 0), (f"{BIN}/sh {script}", 0), (f"{BIN}/true", 12345)} <= programs


@each_source
def test_every_spelling_of_a_path_gives_one_program(source, tmp_path):
    (tmp_path / "link").symlink_to(BIN)
    spellings = f"/bin/true; {BIN}//true; {tmp_path}/link/true; {tmp_path}/link/../bin/true; cd {BIN}; ./true"
    records, _ = record_command(tmp_path, source, "/bin/sh", "-c", spellings)
    assert [record.program for _, record in records if isinstance(record, Exec)][1:] == [f"{BIN}/true"] * 5


def test_perf_names_scripts_that_exit_at_once(tmp_path):
    (script := tmp_path / "job.sh").write_text("true\n")
    records, _ = record_command(tmp_path, "perf", "/bin/sh", "-c", f"for i in $(seq 16); do /bin/sh {script}; done")
    programs = Counter(record.program for _, record in records if isinstance(record, Exec))
    # On x86 the random gap in a new stack sometimes cuts the copy short.
    assert programs[f"{BIN}/sh {script}"] + programs[f"{BIN}/sh ?"] >= 16 > programs[f"{BIN}/sh ?"]


@each_source
def test_exec_from_a_thread_keeps_the_process(source, tmp_path):
    code = "import os, threading as t; x = t.Thread(target=os.execv, args=('/bin/true', ['true'])); x.start(); x.join()"
    records, _ = record_command(tmp_path, source, *build_python_command(code))
    assert len({pid for pid, _ in records}) == 1
    assert [record for _, record in records].count(Exit()) == 3
    assert records[-2][1] == "exit_group"


@each_source
def test_32_bit_program_uses_the_compat_syscall_table(source, tmp_path):
    program = assemble_program(tmp_path, "mov $20, %eax; int $0x80; mov $1, %eax; xor %ebx, %ebx; int $0x80", "-m32")
    records, _ = record_command(tmp_path, source, program)
    assert [call for _, call in filter_calls(records)] == ["getpid", "exit"]
    assert records[0][1].program == str(program)


def test_probe_decodes_int_0x80_in_a_64_bit_program(tmp_path):
    program = assemble_program(tmp_path, "mov $20, %eax; int $0x80; mov $60, %eax; xor %edi, %edi; syscall")
    assert [call for _, call in filter_calls(record_command(tmp_path, "ebpf", program)[0])] == ["getpid", "exit"]


@each_source
def test_ring_overflow_counts_every_dropped_call(source, tmp_path):
    # The command suspends the agent, floods the ring, runs a process with few calls, and resumes the agent.
    loop = "mov $1000000, %ebx; 1: mov $39, %eax; syscall; dec %ebx; jnz 1b; mov $60, %eax; xor %edi, %edi; syscall"
    shell_command = f"kill -STOP $PPID; {assemble_program(tmp_path, loop)}; /bin/uname; kill -CONT $PPID"
    records, result = record_command(tmp_path, source, "/bin/sh", "-c", shell_command)
    saved_count, lost = (
        int(n.replace(",", "")) for n in re.search(r"saved (\S+) calls.* lost (\S+)", result.stderr).groups()
    )
    assert saved_count == len(filter_calls(records))
    assert lost > 500_000
    counts = Counter(call for _, call in filter_calls(records))
    if source == "ebpf":
        assert counts["getpid"] + counts["exit"] + lost == 1_000_000 + 2  # its exit, and the shell's getpid
        assert counts["uname"] == 1
    else:
        assert 1_000_000 < saved_count + lost < 1_000_500


def test_fork_is_not_reported_without_its_exec_while_the_probe_is_attached(cgroup, monkeypatch):
    command = build_cgroup_command(cgroup / "child", "sh", "-c", "echo; read line; /bin/true; echo; read line")
    with start_process(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:
        shell.stdout.readline()
        configure_accesses = EbpfCapture._configure_accesses

        def run_child_and_configure(*arguments):
            shell.stdin.write(b"\n")
            shell.stdout.readline()
            configure_accesses(*arguments)

        monkeypatch.setattr(EbpfCapture, "_configure_accesses", run_child_and_configure)
        batches = EbpfCapture(Scope(cgroup), Vocabulary(), 1 << 16).stop()
    assert [event for batch in batches for event in batch.events if isinstance(event, Fork)] == []


def test_stalled_ring_is_an_error(cgroup):
    capture = EbpfCapture(Scope(cgroup), Vocabulary(), 1 << 16)
    try:
        assert not any(capture.read_batch(0).dropped for _ in range(100))  # an idle ring is not stalled
        with pytest.raises(CaptureError, match="accepts no more calls"):
            for _ in range(100):
                capture._drop_counters[0] += 1  # as the probe does when a reservation fails
                capture.read_batch(0)
    finally:
        capture._probe.close()


@each_source
def test_cgroup_scope_covers_only_its_running_processes(source, cgroup, model, tmp_path):
    (tmp_path / "service.py").write_text("import time\nfor _ in range(3000): time.sleep(0.01)")
    service = [sys.executable, "-IS", tmp_path / "service.py"]
    flags = ["--source", source, "--cgroup", cgroup.name, "--model", model, "--all-verdicts"]
    with start_process(*build_cgroup_command(cgroup / "child", *service)) as watched, start_process(*service):
        wait_until(lambda: Path(f"/proc/{watched.pid}/cmdline").read_text().startswith(sys.executable))
        with start_process(*AGENT_COMMAND, "run", *flags, stdout=subprocess.PIPE, text=True) as agent:
            first_line = agent.stdout.readline()
            for thread in Path(f"/proc/{agent.pid}/task").iterdir():
                assert "CapPrm:\t0000000000000000" in (thread / "status").read_text()
            agent.terminate()
            verdicts = [message for message in parse_json_lines(first_line + agent.stdout.read()) if "pid" in message]
    assert {(verdict["pid"], verdict["program"]) for verdict in verdicts} == {
        (watched.pid, f"{service[0]} {service[2]}")
    }


def test_run_reports_a_watched_command(model):
    result = run_cli("run", "--model", model, "--", *samples.build_command("flood", 1))
    assert result.returncode == 0
    assert parse_json_lines(result.stdout)[0]["evidences"][0]["process"]["path"] == f"{sys.executable} {drill.__file__}"


def test_recording_stops_at_its_size_limit(tmp_path):
    busy_command = build_python_command(
        "import os, random\nfor _ in range(600_000): random.choice([os.getpid, os.getppid, os.getuid])()"
    )
    _, result = record_command(tmp_path, "ebpf", *busy_command, flags=["--max-mib", 0.1])
    assert "size limit" in result.stderr
    (path,) = (tmp_path / "out").iterdir()
    assert path.stat().st_size <= 0.1 * 2**20
    assert path.stat().st_mode & 0o077 == 0


def test_record_without_privileges_names_the_capability(unprivileged_command, tmp_path):
    assert_refused(run_cli("record", "-o", tmp_path, "--", "true", command=unprivileged_command), "CAP_BPF")


def test_doctor_fails_the_source_without_privileges(unprivileged_command):
    result = run_cli("doctor", "--json", command=unprivileged_command)
    assert result.returncode == 1
    assert {check["name"]: check["status"] for check in parse_json_lines(result.stdout)[0]}["source"] == "fail"


def test_doctor_reports_the_selected_source(model):
    result = run_cli("doctor", "--model", model, command=AGENT_COMMAND)
    assert result.returncode == 0
    assert all(
        re.search(line, result.stdout) for line in ("ok +perf", "source +ebpf, the first", "passes its self-test")
    )


def test_shipped_probe_matches_its_source(tmp_path):
    prerequisites.require_program("clang-14")
    subprocess.run(["make", "-s", "probe", f"PROBE_OUT={tmp_path}"], cwd=prerequisites.ROOT, check=True)
    directory = prerequisites.ROOT / "agent/callwarden/sources/capture"
    for name in ("probe.o", "layout.o"):
        assert (tmp_path / name).read_bytes() == (directory / name).read_bytes()


@pytest.mark.parametrize(
    ("kernel", "version", "jit", "expected_message"),
    [
        ("aarch64", (6, 10), "0", "set net.core.bpf_jit_enable to 1"),
        ("aarch64", (6, 10), "1", "loaded"),
        ("aarch64", (6, 10), None, "loaded"),
        ("aarch64", (6, 9), "0", "loaded"),
        ("armv7", (6, 12), "0", "loaded"),
    ],
)
def test_probe_is_not_loaded_on_arm64_without_the_jit(kernel, version, jit, expected_message, tmp_path, monkeypatch):
    def load_object(path):
        raise CaptureError("loaded")

    if jit:
        (tmp_path / "jit").write_text(f"{jit}\n")
    monkeypatch.setattr(ebpf, "_JIT_SYSCTL", tmp_path / "jit")
    monkeypatch.setattr(ebpf, "get_kernel_architecture", lambda: kernel)
    monkeypatch.setattr(ebpf, "get_kernel_version", lambda: version)
    monkeypatch.setattr(ebpf, "BpfObject", load_object)
    with pytest.raises(CaptureError, match=expected_message):
        EbpfCapture(Scope(command=["true"]), Vocabulary(), 1 << 16)
