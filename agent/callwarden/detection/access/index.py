"""Looks up templates among a baseline's patterns."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property

from callwarden.detection.access.generalization import is_unprivileged_port
from callwarden.detection.access.templates import ANY, ANY_SUBTREE, get_program_template, get_subnet
from callwarden.events.accesses import MODIFYING_OPERATIONS, Operation
from callwarden.events.programs import get_program_key
from callwarden.model.manifest import AccessDetectorSpec

# Classes of operations that are compared with each other.
MODIFY = "modify"
OUTBOUND = "outbound"
_CLASSES: dict[str, str] = {
    **dict.fromkeys(MODIFYING_OPERATIONS, MODIFY),
    **dict.fromkeys((Operation.CONNECT, Operation.SEND), OUTBOUND),
}


def get_operation_class(operation: str) -> str:
    return _CLASSES.get(operation, operation)


def get_directory(path: str) -> str:
    return path.rpartition("/")[0]


def _compile_patterns(patterns: Iterable[str]) -> re.Pattern[str] | None:
    expressions = [
        re.escape(pattern).replace(re.escape(ANY_SUBTREE), ".*").replace(re.escape(ANY), "[^/]*")
        for pattern in patterns
        if ANY in pattern
    ]
    return re.compile("|".join(expressions), re.DOTALL) if expressions else None


class TargetSet:
    """The patterns of one class of operations. What only the grading of novelty needs is computed at first use."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = frozenset(patterns)

    def has_path(self, template: str) -> bool:
        return template in self.patterns or bool(self._regex and self._regex.fullmatch(template))

    def has_endpoint(self, template: str) -> bool:
        address, _, port = template.rpartition(":")
        candidates = [template, f"{ANY}:{port}"]
        if is_unprivileged_port(port):
            candidates += [f"{address}:{ANY}", f"{ANY}:{ANY}"]
        return not self.patterns.isdisjoint(candidates)

    def has_subnet(self, template: str) -> bool:
        """Returns whether another address in the subnet of this endpoint is known with the same port."""
        address, _, port = template.rpartition(":")
        return (get_subnet(address), port) in self._subnets

    def has_port(self, port: str) -> bool:
        return any(known_port == port for _, known_port in self._subnets)

    def count_entries(self, directory: str) -> int:
        """Returns the number of patterns directly in `directory`."""
        if count := self._directory_sizes[directory]:
            return count
        return int(bool(self._directory_regex and self._directory_regex.fullmatch(directory)))

    def list_names(self, directory: str) -> list[str]:
        return self._names.get(directory, [])

    def is_below(self, directory: str) -> bool:
        """Returns whether any pattern is in `directory`, at any depth."""
        return directory in self._ancestors

    @cached_property
    def _regex(self) -> re.Pattern[str] | None:
        return _compile_patterns(self.patterns)

    @cached_property
    def _subnets(self) -> set[tuple[str, str]]:
        return {(get_subnet(address), port) for address, _, port in (each.rpartition(":") for each in self.patterns)}

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for directory, _, name in (pattern.rpartition("/") for pattern in self.patterns):
            names[directory].append(name)
        return dict(names)

    @cached_property
    def _directory_sizes(self) -> Counter[str]:
        return Counter({directory: len(names) for directory, names in self._names.items()})

    @cached_property
    def _directory_regex(self) -> re.Pattern[str] | None:
        return _compile_patterns(self._names)

    @cached_property
    def _ancestors(self) -> set[str]:
        return {pattern[: slash.start()] for pattern in self.patterns for slash in re.finditer("/", pattern)}


_EMPTY = TargetSet()


class AccessIndex:
    """Services and programs are given by their templates."""

    def __init__(self, spec: AccessDetectorSpec) -> None:
        self.services = set(spec.services)
        self._programs = {program for programs in spec.services.values() for program in programs}
        self._digests = spec.digests
        self._silenced = {(entry.rule, entry.service) for entry in spec.silenced}
        self.silenced_rules = {entry.rule for entry in spec.silenced}  # for any service
        # By service, program and class of operation. None stands for any service or program.
        patterns: dict[tuple[str | None, str | None, str], set[str]] = defaultdict(set)
        for service, programs in spec.services.items():
            for program, operations in programs.items():
                for operation, targets in operations.items():
                    name = get_operation_class(operation)
                    for key in ((service, None, name), (None, program, name), (None, None, name)):
                        patterns[key].update(targets)
        self._targets = {key: TargetSet(members) for key, members in patterns.items()}
        # A baseline from a source that sees nothing but exec cannot tell whether any other access is new.
        self.has_only_exec = all(name == Operation.EXEC for _, _, name in patterns)

    def get_service_targets(self, service: str, operation_class: str) -> TargetSet:
        return self._targets.get((service, None, operation_class), _EMPTY)

    def get_program_targets(self, program: str | None, operation_class: str) -> TargetSet:
        return self._targets.get((None, get_program_template(program), operation_class), _EMPTY)

    def get_device_targets(self, operation_class: str) -> TargetSet:
        return self._targets.get((None, None, operation_class), _EMPTY)

    def has_program(self, program: str | None) -> bool:
        return get_program_template(program) in self._programs

    def has_other_digest(self, program: str, digest: str) -> bool:
        known = self._digests.get(get_program_key(program))
        return bool(digest and known and digest not in known)

    def is_silenced(self, rule_id: str, service: str) -> bool:
        return (rule_id, service) in self._silenced
