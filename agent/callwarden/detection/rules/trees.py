"""Adds up matches over a process tree: the distinct values of a threshold, and weak signals."""

from collections import OrderedDict
from dataclasses import dataclass, field

from callwarden.detection.rules.definition import Condition
from callwarden.events.accesses import split_endpoint
from callwarden.protocol.detections import Detection, Severity

WEAK_SIGNAL_SECONDS = 600.0
# The number of different rules that one process tree must match within that time.
WEAK_SIGNAL_COUNTS = {Severity.HIGH: 5, Severity.MEDIUM: 3}


@dataclass(slots=True)
class TreeState:
    policy: object  # whose rules it counts for
    # The time at which each was last seen, oldest first.
    _values: dict[int, OrderedDict[str, float]] = field(default_factory=dict)  # by the id of the condition
    _signals: dict[str, tuple[float, Detection]] = field(default_factory=dict)  # by rule

    def reaches_threshold(self, condition: Condition, target: str, time: float) -> bool:
        """Counts `target`, and returns whether the condition's `min_count`, which is above 1, is reached."""
        value = target
        if condition.distinct != "target" and (endpoint := split_endpoint(target)):
            value = endpoint[1] if condition.distinct == "address" else endpoint[2]
        values = self._values.get(id(condition)) or self._values.setdefault(id(condition), OrderedDict())
        values[value] = time
        if len(values) == 1:  # as for most processes, which repeat one peer
            return False
        values.move_to_end(value)
        while len(values) > condition.min_count or abs(time - next(iter(values.values()))) > condition.seconds:
            values.popitem(last=False)
        return len(values) == condition.min_count

    def add_signal(self, detection: Detection, time: float) -> tuple[Severity, list[Detection]] | None:
        """Returns a severity and the signals that add up to it, if `detection` adds a rule to enough others."""
        signals = {rule: each for rule, each in self._signals.items() if abs(time - each[0]) <= WEAK_SIGNAL_SECONDS}
        is_new = detection.rule not in signals
        signals[detection.rule] = time, detection
        self._signals = signals
        severity = next((level for level, count in WEAK_SIGNAL_COUNTS.items() if len(signals) >= count), None)
        return (severity, [each for _, each in signals.values()]) if severity and is_new else None
