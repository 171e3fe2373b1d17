"""Builds batches of accesses from short scripts.

A script has one step per line or between semicolons:

    run PROGRAM [ARGUMENT...]   the current process forks, and the child runs PROGRAM and becomes the current one
    exec PROGRAM [ARGUMENT...]  the current process runs PROGRAM
    fork                        a child becomes the current process
    exit                        the current process exits, and its parent becomes the current one
    detach                      its parent becomes the current one
    wait SECONDS
    OPERATION [TARGET] [detail=TEXT] [error=ENOENT]

It starts in init. `{1..9}` repeats a step for each number, and a program's `#DIGEST` suffix gives its digest.
"""

import errno
import re
import shlex

from callwarden.baseline.access_learning import learn_accesses, sample_accesses
from callwarden.detection.pipeline import Pipeline
from callwarden.events.accesses import Access, Operation
from callwarden.events.batch import BatchBuilder, RecordingMetadata, pack_thread_key
from callwarden.events.programs import build_program_name
from callwarden.events.types import Exec, Exit, Fork
from callwarden.events.vocabulary import Vocabulary
from callwarden.model.bundle import Bundle
from callwarden.model.manifest import Manifest, TrainingMetadata
from callwarden.sources.parsers import recording

START_TIME = 1_800_000_000.0
WEB_REQUEST = "run /usr/sbin/lighttpd; run /var/www/cgi-bin/ping.cgi"
GATEWAY = "run /opt/gateway; listen tcp://0.0.0.0:502"
LOGIN = "run /usr/sbin/dropbear; run /bin/sh"
JOB = "run /usr/sbin/crond; run /etc/jobs/nightly"
PACKAGE_UPDATE = f"{LOGIN}; run /usr/bin/dpkg"


def list_steps(script):
    for step in filter(str.strip, re.split(r"[;\n]", script)):
        if match := re.search(r"\{(\d+)\.\.(\d+)\}", step):
            numbers = range(int(match[1]), int(match[2]) + 1)
            yield from (shlex.split(step.replace(match[0], str(number))) for number in numbers)
        else:
            yield shlex.split(step)


def build_batch(script, vocabulary):
    builder = BatchBuilder()
    stack = [1]
    last_pid = 99
    time = START_TIME

    def add_event(event):
        builder.add_event(pack_thread_key(stack[-1], stack[-1]), event)

    add_event(Exec("/sbin/init", 0))
    add_event(Access(Operation.READ.value, "/etc/inittab", time=time))
    for action, *operands in list_steps(script):
        time += 0.001
        builder.add_call(pack_thread_key(stack[-1], stack[-1]), vocabulary["openat"])
        if action in ("run", "fork"):
            last_pid += 1
            stack.append(last_pid)
            add_event(Fork(stack[-2]))
        if action in ("run", "exec"):
            path, _, digest = operands[0].partition("#")
            program = build_program_name(path, operands[1:])
            add_event(Access(Operation.EXEC.value, program, 0, digest, time, None, " ".join(operands)))
            add_event(Exec(program, digest=digest or None, command_line=" ".join(operands)))
        elif action in ("exit", "detach"):
            if action == "exit":
                add_event(Exit())
            stack.pop()
        elif action == "wait":
            time += float(operands[0])
        elif action != "fork":
            options = dict(operand.split("=", 1) for operand in operands if "=" in operand)
            target = next((operand for operand in operands if "=" not in operand), "")
            error = getattr(errno, options["error"]) if "error" in options else 0
            add_event(Access(Operation(action).value, target, error, options.get("detail", ""), time))
    return builder.build()


def sample_script(script):
    vocabulary = Vocabulary()
    return sample_accesses([build_batch(script, vocabulary)], vocabulary)


def create_bundle(*scripts, **options):
    spec = learn_accesses([sample_script(script) for script in scripts], **options).spec
    return Bundle(Manifest(2, None, TrainingMetadata("", 0, []), [spec], {}), {})


def scan_script(script, bundle=None, **options):
    """Returns the final verdicts."""
    vocabulary = Vocabulary()
    return list(Pipeline(bundle, vocabulary, **options).scan([build_batch(script, vocabulary)]))


def list_detections(script, bundle=None, **options):
    return [detection for verdict in scan_script(script, bundle, **options) for detection in verdict.detections]


def get_max_severity(script, bundle=None, **options):
    return max(verdict.severity for verdict in scan_script(script, bundle, **options))


def write_recording(path, script):
    vocabulary = Vocabulary()
    frame = recording.encode_frame([build_batch(script, vocabulary)], vocabulary, RecordingMetadata(1.0, None))
    path.write_bytes(recording.HEADER + frame)
    return path
