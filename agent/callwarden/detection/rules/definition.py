"""A rule, as builtin.toml and a policy write it. Field names are the TOML keys, which docs/rules.md describes."""

import re
import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

from callwarden import limits
from callwarden.detection.patterns import expand_named_lists
from callwarden.detection.rules.predicates import PREDICATES
from callwarden.events.accesses import Operation
from callwarden.protocol.detections import Severity

WEAK_SIGNALS = "weak-signals"
SEVERITIES = {level.name.lower(): level for level in Severity}
PATTERN_FIELDS = ("target", "detail", "program", "service", "ancestor", "target_program", "command_line")
_DISTINCT_VALUES = ("target", "address", "port")
_TECHNIQUE_ID = re.compile(r"T\d{4}(\.\d{3})?")


def _check_choices(key: str, values: list[str], choices: list[str]) -> None:
    for value in values:
        if value not in choices:
            raise ValueError(f"{key} has {value!r}, which is not one of {', '.join(choices)}")


@dataclass(frozen=True, kw_only=True)
class Condition:
    """It holds if every key that is given does. A list of patterns holds if any of them matches."""

    severity: str | None = None
    operation: list[str] = field(default_factory=list)
    target: list[str] = field(default_factory=list)
    detail: list[str] = field(default_factory=list)
    program: list[str] = field(default_factory=list)
    service: list[str] = field(default_factory=list)
    ancestor: list[str] = field(default_factory=list)  # also matches the process itself
    target_program: list[str] = field(default_factory=list)
    command_line: list[str] = field(default_factory=list)
    except_target: list[str] = field(default_factory=list)
    except_detail: list[str] = field(default_factory=list)
    except_program: list[str] = field(default_factory=list)
    except_service: list[str] = field(default_factory=list)
    except_ancestor: list[str] = field(default_factory=list)
    except_target_program: list[str] = field(default_factory=list)
    except_command_line: list[str] = field(default_factory=list)
    when: list[str] = field(default_factory=list)  # predicates that must all be true
    unless: list[str] = field(default_factory=list)  # predicates that must all be false
    # It holds only once a process tree has matched with `min_count` distinct values within `seconds`.
    distinct: str = "target"
    min_count: int = 1
    seconds: float = 60

    def __post_init__(self) -> None:
        _check_choices("severity", [self.severity] if self.severity is not None else [], list(SEVERITIES))
        _check_choices("operation", expand_named_lists(self.operation), list(Operation))
        _check_choices("when", self.when, list(PREDICATES))
        _check_choices("unless", self.unless, list(PREDICATES))
        _check_choices("distinct", [self.distinct], list(_DISTINCT_VALUES))
        for name in PATTERN_FIELDS:
            expand_named_lists([*getattr(self, name), *getattr(self, f"except_{name}")])
        if not (1 <= self.min_count <= limits.RULE_COUNT_THRESHOLD and self.seconds > 0):
            raise ValueError(f"min_count must be from 1 to {limits.RULE_COUNT_THRESHOLD}, and seconds positive")


@dataclass(frozen=True, kw_only=True)
class Rule(Condition):
    """It matches if its own condition holds, and one of `cases` if there are any. A case may lower the severity."""

    id: str
    summary: str  # a verb phrase in the past tense, whose subject is the program
    severity: str = "medium"
    attack: list[str] = field(default_factory=list)
    cases: list[Condition] = field(default_factory=list)

    def __post_init__(self) -> None:
        try:
            super().__post_init__()
            self._check_fields()
        except ValueError as error:
            raise ValueError(f"rule {self.id}: {error}") from error

    def _check_fields(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", self.id) or self.id == WEAK_SIGNALS:
            raise ValueError(f"its id must be 1 to 64 letters, digits and hyphens, other than {WEAK_SIGNALS}")
        if not 0 < len(self.summary.strip()) <= limits.NAME_CHARACTERS:
            raise ValueError(f"its summary must have 1 to {limits.NAME_CHARACTERS} characters")
        if invalid_id := next((each for each in self.attack if not _TECHNIQUE_ID.fullmatch(each)), None):
            raise ValueError(f"attack has {invalid_id!r}, which is not a technique id such as T1053.003")
        if not all(case.operation or self.operation for case in self.cases or [self]):
            raise ValueError("it needs an operation")
        if any(SEVERITIES[case.severity or self.severity] > SEVERITIES[self.severity] for case in self.cases):
            raise ValueError("a case may not have a higher severity than its rule")


@cache
def load_builtin_rules() -> list[Rule]:
    tables = tomllib.loads(files(__package__).joinpath("builtin.toml").read_text())["rule"]
    # The tests validate this file's types, which would otherwise take a tenth of a second at each start.
    return [Rule(**table | {"cases": [Condition(**case) for case in table.get("cases", ())]}) for table in tables]
