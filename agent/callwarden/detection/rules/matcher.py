"""Compiles rules, and finds the cases that an access satisfies."""

import errno
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

from callwarden.detection.patterns import PatternSet, ProgramPatternSet, expand_named_lists
from callwarden.detection.rules.definition import PATTERN_FIELDS, SEVERITIES, Condition, Rule
from callwarden.detection.rules.predicates import PREDICATES, Subject
from callwarden.events.accesses import Access, Operation
from callwarden.protocol.detections import Severity

_Test = Callable[[Subject], object]
_Matcher = Callable[[Any], bool]

# The fields of an access, whose tests give the same result for every process. Each takes the access and its path key.
_ACCESS_FIELD_GETTERS: dict[str, Callable[[Access, str], Any]] = {
    "target": lambda access, key: key,
    "detail": lambda access, key: access.detail,
    "target_program": lambda access, key: access.target_program,
}
_PROGRAM_FIELDS = ("program", "service", "ancestor", "target_program")


@dataclass(frozen=True, eq=False)
class Case:
    """A rule's own condition together with one of its cases, for one operation."""

    rule: Rule
    severity: Severity
    threshold: Condition | None  # the condition that has a `min_count`
    # Each test has the result that it must give.
    access_tests: list[tuple[Callable[[Access, str], Any], _Matcher, bool]]
    process_tests: list[tuple[_Test, bool]]

    def matches_access(self, access: Access, key: str) -> bool:
        for get_value, matches, expected in self.access_tests:  # noqa: SIM110, since a generator takes twice as long
            if matches(get_value(access, key)) is not expected:
                return False
        return True

    def matches_process(self, subject: Subject) -> bool:
        for test, expected in self.process_tests:  # noqa: SIM110
            if (not test(subject)) is expected:
                return False
        return True


@dataclass(frozen=True)
class _OperationIndex:
    """Most accesses have a target that no rule names, so one test on all the patterns comes first."""

    any_target: _Matcher
    cases: list[Case]
    general_cases: list[Case]  # those that name no target, or that count many ordinary ones


class RuleMatcher:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._indexes: dict[str, _OperationIndex] = {}  # each is built when its operation first occurs
        self._matchers: dict[tuple[bool, tuple[str, ...]], _Matcher] = {}

    def find_candidates(self, access: Access, key: str) -> list[Case]:
        """Returns the cases that some process may satisfy with `access`, the most severe first."""
        if access.error == errno.ENOENT:
            return []
        operation = access.operation
        index = self._indexes.get(operation) or self._indexes.setdefault(operation, self._build_index(operation))
        cases = index.cases if index.any_target(key) else index.general_cases
        return [case for case in cases if case.matches_access(access, key)] if cases else cases

    def _build_index(self, operation: str) -> _OperationIndex:
        cases = []
        general_cases = set()
        targets = []
        for rule in self._rules:
            for conditions in _list_cases(rule, {operation}):
                cases.append(case := self._compile_case(rule, conditions, operation))
                patterns = next((condition.target for condition in conditions if condition.target), None)
                if patterns and not case.threshold:
                    targets += patterns
                else:
                    general_cases.add(case)
        cases.sort(key=lambda case: -case.severity)
        any_target = self._get_matcher(targets, operation == Operation.EXEC)
        return _OperationIndex(any_target, cases, [case for case in cases if case in general_cases])

    def _compile_case(self, rule: Rule, conditions: list[Condition], operation: str) -> Case:
        threshold = next((condition for condition in conditions if condition.min_count > 1), None)
        case = Case(rule, SEVERITIES[conditions[0].severity or rule.severity], threshold, [], [])
        for expected, prefix, predicates_key in ((True, "", "when"), (False, "except_", "unless")):
            for name in PATTERN_FIELDS:
                is_program = name in _PROGRAM_FIELDS or (name == "target" and operation == Operation.EXEC)
                for patterns in filter(None, (getattr(condition, prefix + name) for condition in conditions)):
                    matches = self._get_matcher(patterns, is_program)
                    if name in _ACCESS_FIELD_GETTERS:
                        case.access_tests.append((_ACCESS_FIELD_GETTERS[name], matches, expected))
                    else:
                        case.process_tests.append((_create_process_test(name, matches), expected))
            names = (name for condition in conditions for name in getattr(condition, predicates_key))
            case.process_tests.extend((PREDICATES[name], expected) for name in names)
        return case

    def _get_matcher(self, patterns: list[str], is_program: bool) -> _Matcher:
        if (key := (is_program, tuple(patterns))) not in self._matchers:
            self._matchers[key] = (ProgramPatternSet(patterns) if is_program else PatternSet(patterns)).matches
        return self._matchers[key]


def list_target_patterns(rules: Sequence[Rule], operations: Set[str]) -> list[str]:
    """Returns the patterns that `rules` match the targets of `operations` against."""
    conditions = (each for rule in rules for case in _list_cases(rule, operations) for each in case)
    return list(dict.fromkeys(pattern for each in conditions for pattern in (*each.target, *each.except_target)))


def _list_cases(rule: Rule, operations: Set[str]) -> Iterator[list[Condition]]:
    """Yields the conditions of each case that may apply to one of `operations`, the case's own first."""
    for conditions in [[case, rule] for case in rule.cases] or [[rule]]:
        if not any(operations.isdisjoint(expand_named_lists(each.operation)) for each in conditions if each.operation):
            yield list(conditions)


def _create_process_test(name: str, matches: _Matcher) -> _Test:
    def test_ancestors(subject: Subject) -> bool:
        for ancestor in subject.event.lineage.ancestry:
            if matches(ancestor.program):
                return True
        return matches(subject.event.program)

    tests: dict[str, _Test] = {
        "program": lambda subject: matches(subject.event.program),
        "service": lambda subject: matches(subject.event.lineage.service),
        "ancestor": test_ancestors,
        "command_line": lambda subject: matches(f"{subject.event.event.command_line or ''} "),
    }
    return tests[name]
