"""Compares every access with the baseline, and grades those that are new."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

from callwarden import limits
from callwarden.detection.access import file_grading, network_grading, process_grading
from callwarden.detection.access.index import MODIFY, OUTBOUND, AccessIndex, get_operation_class
from callwarden.detection.access.novelty import Actor, Grade, Novelty
from callwarden.detection.access.templates import (
    ANY,
    get_path_template,
    get_program_template,
    get_template,
    is_endpoint_template,
    is_ignored,
)
from callwarden.detection.detection_log import DetectionLog, describe_access
from callwarden.detection.detector import Detector, DetectorContext
from callwarden.detection.memo import AccessMemo
from callwarden.detection.patterns import get_patterns, get_program_patterns
from callwarden.detection.score import ProcessScore
from callwarden.events.accesses import Access, Operation
from callwarden.events.grouped import GroupedEvents, ProcessEvent
from callwarden.events.paths import get_path_key
from callwarden.events.process import Lineage, Process, is_server
from callwarden.events.roles import Role, get_role
from callwarden.events.types import EventType
from callwarden.model.bundle import Bundle
from callwarden.model.manifest import AccessDetectorSpec
from callwarden.protocol.detections import Severity

# A service whose start training did not see is expected to do new things for this long after it starts.
_START_SECONDS = 5.0
_REPLACED_PROGRAM = Grade(Severity.HIGH, "ran a program whose contents differ from the baseline's", ("T1554",))
_GRADERS: dict[str, Callable[[Novelty], Grade]] = {
    Operation.READ: file_grading.grade_read,
    MODIFY: file_grading.grade_modification,
    OUTBOUND: network_grading.grade_outbound,
    Operation.LISTEN: network_grading.grade_listen,
    Operation.ACCEPT: network_grading.grade_accept,
    Operation.REDIRECT_STDIO: network_grading.grade_redirection,
    Operation.EXEC: process_grading.grade_exec,
    Operation.SIGNAL: process_grading.grade_signal,
    Operation.SET_NAME: process_grading.grade_name,
    Operation.SET_UID: process_grading.grade_user,
    **dict.fromkeys(process_grading.PRIVILEGED_OPERATIONS, process_grading.grade_privileged_operation),
}


class AccessDetector(Detector):
    event_types = frozenset[EventType]({Access})

    def __init__(self, spec: AccessDetectorSpec, bundle: Bundle, context: DetectorContext) -> None:
        self._kind = spec.kind
        self._context = context
        self._index = AccessIndex(spec)
        self._log = DetectionLog(spec.kind, context)
        self._start_times: dict[str, float] = {}  # by the template of a known service
        self._time = 0.0  # of the latest access
        self._batch_time = 0.0  # of the first access in the latest batch

    @property
    def has_targets(self) -> bool:
        return not self._index.has_only_exec

    def process_events(self, events: GroupedEvents, now: float) -> None:
        if not (accesses := events.get_events(Access)):
            return
        self._batch_time = accesses[0].event.time or now
        for event, memo in zip(accesses, self._context.access_memos, strict=True):
            if event.relocated:
                self._check_access(event, AccessMemo(), now)
            elif not (memo.is_ignored or event.lineage.service in memo.known_services):
                self._check_access(event, memo, now)
        self._time = accesses[-1].event.time or now

    def collect_scores(self, now: float) -> list[ProcessScore]:
        return self._log.collect_scores()

    def release_processes(self, processes: Sequence[Process]) -> None:
        self._log.release_processes(processes)

    def is_silenced(self, rule_id: str, event: ProcessEvent[Access]) -> bool:
        """A rule is silenced for the accesses that the service made when training saw the rule match."""
        if rule_id not in self._index.silenced_rules:
            return False
        event = event.relocated or event
        service = get_program_template(event.lineage.service)
        access = event.event
        return self._index.is_silenced(rule_id, service) and self._is_known(access, get_template(access), service)

    def is_directory_known(self, service: str, directory: str) -> bool:
        """Returns whether `service` may read any file in `directory`, other than a secret."""
        targets = self._index.get_service_targets(get_program_template(service), Operation.READ)
        # No template has ANY, so only a wildcard matches this name.
        return targets.has_path(get_path_template(f"{directory}/") + ANY)

    def is_calls_exempt(self, process: Process, program: str | None) -> bool:
        """Returns whether only accesses are scored for this program of `process`, and not the order of its calls.

        Maintenance and routine tools make calls that training never saw, and their accesses tell more.
        """
        lineage = self._context.translate_lineage(process.lineage)
        # The calls of a batch have no times, so they count as part of a start that overlaps it.
        start_time = self._start_times.get(get_program_template(lineage.service), 0)
        time = start_time if self._batch_time < start_time <= self._time else self._batch_time
        is_maintenance = self._classify_actor(process.pid, program, lineage, time) is Actor.MAINTENANCE
        if is_maintenance and not lineage.is_login:
            return True
        return _is_routine_tool(program) and (is_maintenance or not self._index.has_program(program))

    def _check_access(self, event: ProcessEvent[Access], memo: AccessMemo, now: float) -> None:
        known_event = event.relocated or event
        access = known_event.event
        self._time = access.time or now
        is_exec = access.operation == Operation.EXEC
        if is_exec:
            self._check_program(event)
        elif self._index.has_only_exec or is_ignored(access):
            memo.is_ignored = True
            return
        template = get_template(access)
        service = get_program_template(known_event.lineage.service)
        if not self._is_known(access, template, service):
            self._grade_access(event, template, service)
        elif not is_exec:
            memo.add_known_service(known_event.lineage.service)

    def _is_known(self, access: Access, template: str, service: str) -> bool:
        targets = self._index.get_service_targets(service, get_operation_class(access.operation))
        if template in targets.patterns:
            return True
        if is_endpoint_template(access.operation, template):
            return targets.has_endpoint(template)
        # A pattern that stands for a busy directory does not cover a secret in it.
        return targets.has_path(template) and not (access.operation == Operation.READ and _is_listed_secret(access))

    def _check_program(self, event: ProcessEvent[Access]) -> None:
        access = (event.relocated or event).event
        if self._index.has_other_digest(access.target, access.detail):
            self._add_detection(event, "replaced_program", _REPLACED_PROGRAM)
        program = get_program_template(access.target)
        if program in self._index.services and not self._index.get_device_targets(Operation.EXEC).has_path(program):
            self._start_times[program] = self._time

    def _grade_access(self, event: ProcessEvent[Access], template: str, service: str) -> None:
        known_event = event.relocated or event
        access = known_event.event
        operation_class = get_operation_class(access.operation)
        if grade_novelty := _GRADERS.get(operation_class):
            actor = self._classify_actor(event.process.pid, known_event.program, known_event.lineage, self._time)
            grade = grade_novelty(
                Novelty(known_event, access, get_path_key(event.event.target), template, service, actor, self._index)
            )
            if grade.severity > Severity.INFORMATIONAL:
                self._add_detection(event, f"new_{access.operation}", grade)

    def _classify_actor(self, pid: int, program: str | None, lineage: Lineage, time: float) -> Actor:
        service = get_program_template(lineage.service)
        if time and abs(time - self._start_times.get(service, -math.inf)) < _START_SECONDS:
            return Actor.EXPOSED if lineage.server else Actor.MAINTENANCE
        if lineage.server or is_server(pid, program, lineage):
            return Actor.EXPOSED
        role = get_role(lineage.service)
        if lineage.is_login or role in (Role.LAUNCHER, Role.INIT_SCRIPT, Role.LOGIN_SERVER):
            return Actor.MAINTENANCE
        is_unseen_job = service not in self._index.services and role is Role.SERVICE
        return Actor.MAINTENANCE if is_unseen_job and process_grading.is_installed(lineage.service) else Actor.SERVICE

    def _add_detection(self, event: ProcessEvent[Access], rule: str, grade: Grade) -> None:
        detection = describe_access(event, self._kind, rule, grade.summary, grade.severity, list(grade.attack))
        if not self._context.policy.allows_detection(detection):
            self._log.add(event, detection)


@lru_cache(limits.CACHED_PROGRAMS)
def _is_routine_tool(program: str | None) -> bool:
    """An interpreter with inline code could be anything."""
    if not program or not process_grading.is_installed(program):
        return False
    is_tool = get_role(program) is Role.TOOL and not get_program_patterns("@interpreters").matches(program)
    return is_tool or get_program_patterns("@routine_tools").matches(program)


def _is_listed_secret(access: Access) -> bool:
    return get_patterns("@secrets").matches(get_path_key(access.target))
