"""Grades a new access to a file by its operation, its target, and the distance to what the service is known to use."""

import errno
import re

from callwarden.detection.access.index import MODIFY, TargetSet, get_directory
from callwarden.detection.access.novelty import ROUTINE, Actor, Grade, Novelty
from callwarden.detection.patterns import get_command_name, get_patterns
from callwarden.events.accesses import Access, Detail, Operation
from callwarden.events.roles import Role, get_role
from callwarden.protocol.detections import Severity

LOW, MEDIUM, HIGH = Severity.LOW, Severity.MEDIUM, Severity.HIGH

_SCRATCH_PATH = re.compile(r"(/tmp|/var/tmp|/run|/dev/shm|/var/lock|/var/cache)/[^/]+")
# Unrelated programs keep their files in these, so two files in one of them are not near each other.
_SHARED_DIRECTORY = re.compile(r"(.*/(etc|dev|root|home|opt|usr|var|var/lib|bin|sbin))?")
# A directory in which a service uses so many names may also get new subdirectories.
_MIN_BUSY_ENTRIES = 3


def grade_read(novelty: Novelty) -> Grade:
    if novelty.access.error == errno.ENOENT or novelty.is_in("@standard_streams"):
        return ROUTINE
    if novelty.key == "/etc/passwd" or novelty.is_in("@process_secrets"):
        is_unusual = novelty.actor is Actor.EXPOSED and not novelty.get_program_targets().has_path(novelty.template)
        return (
            Grade(MEDIUM, "read account or process details for the first time", ("T1087.001", "T1003.007"))
            if is_unusual
            else ROUTINE
        )
    if novelty.is_in("@system_information") or novelty.get_service_targets(MODIFY).has_path(novelty.template):
        return ROUTINE
    is_archiver = novelty.actor is not Actor.EXPOSED and novelty.is_by("@archivers")
    if novelty.access.detail != Detail.DIRECTORY and is_secret(novelty.key) and not is_archiver:
        return Grade(_grade_secret(novelty), "read a secret that it has never read", ("T1552.001",))
    if novelty.key.endswith(".so") or ".so." in novelty.key:
        is_installed = novelty.is_in("@installed_programs") or _is_near(novelty, novelty.get_service_targets())
        return Grade(LOW if is_installed else MEDIUM, "loaded a library that it has never used", ("T1129",))
    is_expected = (
        novelty.actor is Actor.MAINTENANCE
        or novelty.access.error
        or is_archiver
        or novelty.access.detail == Detail.DIRECTORY
        or _is_in_new_scratch_path(novelty)
        or _is_own_file(novelty)
        or (novelty.actor is Actor.SERVICE and novelty.is_in("@log_paths"))
        or _is_near(novelty, novelty.get_service_targets(MODIFY))
        or _is_like_known_read(novelty)
    )
    return Grade(LOW if is_expected else MEDIUM, "read a file that it has never read", ("T1005",))


def grade_modification(novelty: Novelty) -> Grade:
    access = novelty.access
    if access.error in (errno.ENOENT, errno.EEXIST) or novelty.is_in("@standard_streams"):
        return ROUTINE
    if _is_in_new_scratch_path(novelty):
        is_hidden = novelty.actor is Actor.EXPOSED and "/." in novelty.key
        severity = MEDIUM if is_hidden and not _is_near(novelty, novelty.get_service_targets()) else LOW
        return Grade(severity, "changed a new scratch file", ("T1074.001",))
    if novelty.is_in("@protected_paths") and not novelty.is_in("@memory_paths"):
        return Grade(_grade_protected_path(novelty), "changed a system file that it has never changed", ("T1565.001",))
    if novelty.is_in("@log_paths"):
        return Grade(_grade_log(novelty), "changed a log that it has never changed", ("T1685.006",))
    if novelty.get_device_targets(Operation.EXEC).has_path(novelty.template):
        return Grade(HIGH, "changed a program", ("T1554",))
    if novelty.actor is Actor.EXPOSED and novelty.is_in("@code_files"):
        return Grade(MEDIUM, "wrote code in a new path", ("T1505.003",))
    return Grade(_grade_data_file(novelty), "changed a file that it has never changed", ("T1565.001",))


def is_secret(key: str) -> bool:
    if get_patterns("@secrets").matches(key):
        return True
    directory, _, name = key.lower().rpartition("/")
    names = get_patterns("@secret_names")
    is_named = names.matches(name) or names.matches(directory.rpartition("/")[2])
    return is_named and not name.endswith((".html", ".css", ".js", ".png", ".svg", ".py", ".cgi"))


def _grade_secret(novelty: Novelty) -> Severity:
    if get_role(novelty.event.program) is Role.TOOL:
        return novelty.select(exposed=HIGH, service=HIGH, maintenance=MEDIUM)
    if _is_own_file(novelty) or novelty.is_by("@authenticators", "@system_managers"):
        return LOW
    return novelty.select(exposed=HIGH, service=HIGH, maintenance=LOW)


def _grade_protected_path(novelty: Novelty) -> Severity:
    if novelty.is_by("@system_managers") or _is_derived_name(novelty, novelty.get_service_targets()):
        return LOW
    # An administrator edits settings and uses devices. The rules know the files that give persistence.
    is_setting = novelty.is_in("*/etc/*", "/dev/*", "/sys/*", "/proc/*") and not novelty.is_in("@storage_devices")
    is_backup = novelty.actor is not Actor.EXPOSED and "backup" in novelty.key
    return LOW if is_backup else novelty.select(exposed=HIGH, service=HIGH, maintenance=LOW if is_setting else MEDIUM)


def _grade_log(novelty: Novelty) -> Severity:
    """Rotation renames a log or copies it, and deletes old generations. It never deletes the current one."""
    if novelty.is_by("@log_managers"):
        return LOW
    is_current = novelty.template in novelty.get_device_targets().patterns and "#" not in novelty.template
    if novelty.actor is not Actor.EXPOSED:
        return MEDIUM if is_current and novelty.access.operation == Operation.DELETE else LOW
    is_own_log = not novelty.event.lineage.server or _is_near(novelty, novelty.get_service_targets())
    return LOW if is_own_log and not (is_current and _is_destructive(novelty.access)) else MEDIUM


def _is_destructive(access: Access) -> bool:
    return access.operation in (Operation.DELETE, Operation.TRUNCATE) or access.detail == Detail.TRUNCATE


def _grade_data_file(novelty: Novelty) -> Severity:
    if _is_own_file(novelty):
        return LOW
    is_known_file = any(
        novelty.get_device_targets(each).has_path(novelty.template) for each in (Operation.READ, MODIFY)
    )
    if novelty.actor is Actor.MAINTENANCE:
        is_permanent = is_known_file and "#" not in novelty.template and not novelty.is_in("@scratch_paths")
        return MEDIUM if _is_destructive(novelty.access) and is_permanent and not novelty.is_by("sqlite3") else LOW
    if novelty.actor is Actor.SERVICE and not is_known_file and novelty.is_in("@backup_paths"):
        return LOW
    if not _is_near(novelty, novelty.get_service_targets()):
        return MEDIUM
    is_read_only = novelty.template in novelty.get_device_targets(Operation.READ).patterns
    return MEDIUM if is_read_only and not novelty.get_device_targets().has_path(novelty.template) else LOW


def _is_near(novelty: Novelty, targets: TargetSet) -> bool:
    """Returns whether the target is in a directory that `targets` has, or in a new subdirectory of a busy one."""
    directory = get_directory(novelty.template)
    if _SHARED_DIRECTORY.fullmatch(directory):
        return _is_derived_name(novelty, targets)
    if targets.count_entries(directory):
        return True
    parent = get_directory(directory)
    is_new = not any(novelty.get_device_targets(each).is_below(directory) for each in (Operation.READ, MODIFY))
    return is_new and not _SHARED_DIRECTORY.fullmatch(parent) and targets.count_entries(parent) >= _MIN_BUSY_ENTRIES


def _is_derived_name(novelty: Novelty, targets: TargetSet) -> bool:
    """As `state.json.tmp` and `.state.json.swp` are from `state.json`."""
    directory, _, name = novelty.template.rpartition("/")
    return any(len(known) > 3 and name.lstrip(".").startswith(known) for known in targets.list_names(directory))


def _is_like_known_read(novelty: Novelty) -> bool:
    """A tool under a server reads whatever a request names, so its new file must also be of a known kind."""
    targets = novelty.get_service_targets()
    if not _is_near(novelty, targets):
        return False
    if novelty.actor is not Actor.EXPOSED or get_role(novelty.event.program) is not Role.TOOL:
        return True
    directory, _, name = novelty.template.rpartition("/")
    known_names = targets.list_names(directory)
    extensions = {known.rpartition(".")[2] for known in known_names}
    return len(known_names) >= _MIN_BUSY_ENTRIES or name.rpartition(".")[2] in extensions


def _is_in_new_scratch_path(novelty: Novelty) -> bool:
    """A directory there that the baseline knows is some service's home, and is graded like any other."""
    if not (match := _SCRATCH_PATH.match(novelty.template)):
        return False
    classes = (Operation.READ, MODIFY, Operation.EXEC)
    return not any(novelty.get_device_targets(each).is_below(match[0]) for each in classes)


def _is_own_file(novelty: Novelty) -> bool:
    """Returns whether a daemon uses a file that is named after it, such as its settings at a reload."""
    program = novelty.event.program
    if not program or get_role(program) is Role.TOOL:
        return False
    name = re.split(r"[-_.]", get_command_name(program))[0]
    return len(name) > 3 and any(part.startswith(name) for part in novelty.key.split("/")[-3:])
