"""Grades a new program, and a new operation on a process or on the kernel."""

from functools import lru_cache

from callwarden import limits
from callwarden.detection.access.index import get_directory
from callwarden.detection.access.novelty import ROUTINE, Actor, Grade, Novelty
from callwarden.detection.patterns import get_command_name, get_program_patterns, list_program_files
from callwarden.events.accesses import OWN_SERVICE, Operation
from callwarden.protocol.detections import Severity

LOW, MEDIUM, HIGH = Severity.LOW, Severity.MEDIUM, Severity.HIGH

_TERMINATING_SIGNALS = ("KILL", "TERM", "STOP", "INT", "QUIT")
_SHARED_DIRECTORIES = ("/tmp", "/var/tmp", "/run", "/dev/shm", "/usr/bin", "/usr/sbin")
PRIVILEGED_OPERATIONS = {
    Operation.RAW_SOCKET: ("opened a raw socket for the first time", ("T1040", "T1095")),
    Operation.PTRACE: ("traced a process for the first time", ("T1055.008",)),
    Operation.MOUNT: ("changed a mount point for the first time", ("T1564.013",)),
    Operation.LOAD_MODULE: ("loaded or removed a new kernel module", ("T1547.006",)),
    Operation.BPF: ("loaded a BPF program for the first time", ("T1014",)),
    Operation.IO_URING: ("set up io_uring for the first time", ("T1106",)),
}


def grade_exec(novelty: Novelty) -> Grade:
    program = novelty.access.target
    is_known = novelty.get_device_targets().has_path(novelty.template) or novelty.template in novelty.index.services
    # A job or a page that training did not see lies beside those that it did.
    directory = get_directory(novelty.template)
    is_sibling = directory not in _SHARED_DIRECTORIES and novelty.get_service_targets().count_entries(directory)
    summary = "ran a program that it has never run" if is_known else "ran a program that is not in the baseline"
    if is_sibling:
        severity = LOW
    elif not (is_known or is_installed(program)):
        severity = HIGH
    elif novelty.actor is Actor.MAINTENANCE:
        severity = LOW
    else:
        expected_tools = "@inert_tools" if novelty.actor is Actor.EXPOSED else "@routine_tools"
        severity = LOW if get_program_patterns(expected_tools).matches(program) else MEDIUM
    return Grade(severity, summary, ("T1059",))


@lru_cache(limits.CACHED_PROGRAMS)
def is_installed(program: str) -> bool:
    patterns = get_program_patterns("@installed_programs")
    return all(patterns.matches(file) for file in list_program_files(program))


def grade_signal(novelty: Novelty) -> Grade:
    access = novelty.access
    if access.target_program == OWN_SERVICE or access.detail not in _TERMINATING_SIGNALS:
        return ROUTINE
    is_identified = access.target_program is not None
    severity = novelty.select(exposed=MEDIUM, service=MEDIUM if is_identified else LOW, maintenance=LOW)
    is_own_child = not is_identified and not novelty.is_by("kill", "killall", "pkill", "@shells", "*.cgi", "*.sh")
    return Grade(LOW if is_own_child else severity, "stopped a process that it has never stopped", ("T1489",))


def grade_name(novelty: Novelty) -> Grade:
    """A program that names its threads may start a new kind of thread."""
    is_own_name = get_command_name(novelty.event.program or "").startswith(novelty.key)
    is_expected = is_own_name or novelty.get_program_targets().patterns or novelty.actor is Actor.MAINTENANCE
    return Grade(LOW if is_expected else MEDIUM, "took a new name", ("T1036.005",))


def grade_user(novelty: Novelty) -> Grade:
    if novelty.key != "0" or not novelty.event.user:
        return ROUTINE
    severity = novelty.select(exposed=HIGH, service=MEDIUM, maintenance=LOW)
    return Grade(severity, "became root for the first time", ("T1548",))


def grade_privileged_operation(novelty: Novelty) -> Grade:
    is_usual_for_program = novelty.get_program_targets().has_path(novelty.template) or novelty.is_by("ping", "ping6")
    severity = LOW if is_usual_for_program else novelty.select(exposed=HIGH, service=MEDIUM, maintenance=LOW)
    return Grade(severity, *PRIVILEGED_OPERATIONS[Operation(novelty.access.operation)])
