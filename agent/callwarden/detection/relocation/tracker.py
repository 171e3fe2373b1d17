"""Gives the detectors a relocated program under its known name, so that its own baseline applies to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from callwarden.detection.access.templates import get_program_template
from callwarden.detection.detection_log import DetectionLog, describe_access
from callwarden.detection.detector import Detector, DetectorContext
from callwarden.detection.relocation.matching import KnownPrograms, Move
from callwarden.detection.relocation.provenance import CREATING_OPERATIONS, UntrustedPaths
from callwarden.detection.score import Explanation, ProcessScore
from callwarden.detection.severity import SEVERITY_EVIDENCE
from callwarden.detection.verdict import Verdict
from callwarden.events.accesses import Access, Operation
from callwarden.events.grouped import GroupedEvents, ProcessEvent
from callwarden.events.paths import get_path_key
from callwarden.events.process import Lineage, Process
from callwarden.events.types import Call, CounterSample, EventType
from callwarden.model.scores import evidence_to_score
from callwarden.protocol.detections import Severity

_DETECTOR = "relocation"
_RULE = "relocated_program"
_EVIDENCE = SEVERITY_EVIDENCE[Severity.INFORMATIONAL]
_MAX_RELOCATIONS = 1024  # further programs stay unknown
# During a graceful restart both versions run. If the known path is in use after this long, nothing has replaced it.
_MAX_OVERLAP_SECONDS = 60.0


@dataclass(slots=True)
class _Relocation:
    move: Move
    start_time: float | None  # None until an access gives the time
    digest: str | None  # the first that was seen


class RelocationTracker(Detector):
    """It decides from the events alone, and must get them before the other detectors."""

    event_types = frozenset[EventType]({Access, Call})

    def __init__(self, known_programs: KnownPrograms, context: DetectorContext) -> None:
        self._known_programs = known_programs
        self._context = context
        self._find_move = lru_cache(1024)(self._find_move_of_unknown_program)
        self._log = DetectionLog(_DETECTOR, context)
        self._notices: list[Verdict] = []
        self._reported_programs: set[str | None] = set()
        self._reset()

    def process_events(self, events: GroupedEvents, now: float) -> None:
        if self._input_name != self._context.process_table.input_name:
            self._reset()
        find_move = self._find_move
        for event, memo in zip(events.get_events(Access), self._context.access_memos, strict=True):
            if memo.may_install_program:
                memo.may_install_program = self._add_access(event)
            if move := find_move(event.program):
                self._add_running_program(event.process, event.program, move)
            if self._relocations:
                self._check_overlap(event.program, event.event.time or now)
                event.relocated = self._translate_access(event)
        if any(map(find_move, set(events.calls.programs))):
            owners = self._context.process_table.owners
            for program, slot in zip(events.calls.programs, events.calls.segment_slots.tolist(), strict=True):
                if move := find_move(program):
                    self._add_running_program(owners[slot], program, move)

    def collect_scores(self, now: float) -> list[ProcessScore]:
        return self._log.collect_scores()

    def release_processes(self, processes: Sequence[Process]) -> None:
        self._log.release_processes(processes)

    def pop_notices(self) -> list[Verdict]:
        """Returns an informational verdict for each program that has been relocated since the last call."""
        notices, self._notices = self._notices, []
        return notices

    def translate_programs(self, events: GroupedEvents) -> GroupedEvents:
        """Renames the programs of calls and counters. An access has its translation in `ProcessEvent.relocated`."""
        if not self._relocations:
            return events
        calls = replace(events.calls, programs=list(map(self._translate_program, events.calls.programs)))
        by_type = dict(events.by_type)
        if samples := by_type.get(CounterSample):
            by_type[CounterSample] = [replace(each, program=self._translate_program(each.program)) for each in samples]
        return GroupedEvents(calls, by_type, events.ended_slots)

    def translate_lineage(self, lineage: Lineage) -> Lineage:
        relocation = self._relocations.get(lineage.service)
        return replace(lineage, service=relocation.move.known_program) if relocation else lineage

    def _reset(self) -> None:
        self._input_name = self._context.process_table.input_name
        self._untrusted_paths = UntrustedPaths(self._known_programs)
        self._relocations: dict[str, _Relocation] = {}  # by the new name
        self._revoked_programs: set[str] = set()
        self._index_relocations()

    def _index_relocations(self) -> None:
        self._programs_by_known_template: dict[str, list[str]] = {}
        self._directories: dict[str, str] = {}  # the known prefix of each new one
        for program, relocation in self._relocations.items():
            self._index_relocation(program, relocation.move)
        self._has_untimed_relocation = True

    def _index_relocation(self, program: str, move: Move) -> None:
        self._programs_by_known_template.setdefault(get_program_template(move.known_program), []).append(program)
        for new, old in move.directories.items():
            self._directories.setdefault(f"{new}/", f"{old}/")

    def _find_move_of_unknown_program(self, program: str | None) -> Move | None:
        return self._known_programs.find_move(program) if program and program not in self._known_programs else None

    def _add_access(self, event: ProcessEvent[Access]) -> bool:
        """Returns False if no such access can create or run a relocated program, whichever process makes it."""
        access = event.event
        if access.operation in CREATING_OPERATIONS and self._untrusted_paths.can_create_program(access):
            self._untrusted_paths.add_access(event, self._context.policy)
        elif access.operation == Operation.EXEC and not access.error and (move := self._find_move(access.target)):
            self._add_execution(event, move)
        else:
            return False
        return True

    def _add_execution(self, event: ProcessEvent[Access], move: Move) -> None:
        program = event.event.target
        if program in self._relocations or self._accept_move(program, move, event.event.detail):
            self._report_relocation(replace(event, program=program), move)

    def _add_running_program(self, process: Process, program: str | None, move: Move) -> None:
        """Handles a program whose exec the source has not reported as an access."""
        if program and program not in self._relocations and self._accept_move(program, move, None):
            access = Access(Operation.EXEC.value, program)
            self._report_relocation(ProcessEvent(process, access, program, process.lineage, process.user), move)

    def _accept_move(self, program: str, move: Move, digest: str | None) -> bool:
        is_full = len(self._relocations) + len(self._revoked_programs) >= _MAX_RELOCATIONS
        if is_full or program in self._revoked_programs or self._untrusted_paths.forbids(program, move):
            return False
        self._relocations[program] = _Relocation(move, None, digest)
        self._index_relocation(program, move)
        self._has_untimed_relocation = True
        return True

    def _report_relocation(self, event: ProcessEvent[Access], move: Move) -> None:
        summary = f"runs in place of {move.known_program}"
        detection = describe_access(event, _DETECTOR, _RULE, summary, Severity.INFORMATIONAL, [])
        if self._context.policy.allows_detection(detection):
            return
        self._log.add(event, detection)
        if event.program not in self._reported_programs and len(self._reported_programs) < _MAX_RELOCATIONS:
            self._reported_programs.add(event.program)
            explanations = [Explanation(_EVIDENCE, [detection].copy)]
            score = evidence_to_score(_EVIDENCE)
            self._notices.append(Verdict(event.process, 0, _DETECTOR, score, False, False, 0, explanations))

    def _check_overlap(self, program: str | None, time: float) -> None:
        """Revokes the relocations of `program`, if it is a known one that has outlived them."""
        if self._has_untimed_relocation:
            self._has_untimed_relocation = False
            for relocation in self._relocations.values():
                relocation.start_time = time if relocation.start_time is None else relocation.start_time
        replacements = self._programs_by_known_template.get(get_program_template(program))
        if not (replacements and program and program in self._known_programs):
            return
        start_times = {name: self._relocations[name].start_time or 0 for name in replacements}
        if expired := [name for name, start_time in start_times.items() if time - start_time > _MAX_OVERLAP_SECONDS]:
            for name in expired:
                del self._relocations[name]
            self._revoked_programs.update(expired)
            self._index_relocations()

    def _translate_program(self, program: str | None) -> str | None:
        relocation = self._relocations.get(program or "")
        return relocation.move.known_program if relocation else program

    def _translate_access(self, event: ProcessEvent[Access]) -> ProcessEvent[Access] | None:
        """Returns None if nothing in the event has moved."""
        access = event.event
        if access.operation == Operation.EXEC:
            access = self._translate_execution(access)
        elif access.target_program in self._relocations:
            access = replace(access, target_program=self._translate_program(access.target_program))
        elif self._directories:
            key = get_path_key(access.target)
            if prefix := max(filter(key.startswith, self._directories), key=len, default=None):
                access = replace(access, target=self._directories[prefix] + key.removeprefix(prefix))
        program = self._translate_program(event.program)
        lineage = self.translate_lineage(event.lineage)
        if access is event.event and program is event.program and lineage is event.lineage:
            return None
        return ProcessEvent(event.process, access, program, lineage, event.user)

    def _translate_execution(self, access: Access) -> Access:
        """An update may change a program's contents once. A later digest is compared with the baseline's."""
        if (relocation := self._relocations.get(access.target)) is None:
            return access
        relocation.digest = relocation.digest or access.detail
        digest = "" if access.detail == relocation.digest else access.detail
        return replace(access, target=relocation.move.known_program, detail=digest)
