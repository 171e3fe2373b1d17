"""The messages on the topic `health`. Field names are the JSON keys."""

from dataclasses import dataclass, field

import orjson

from callwarden.protocol import limits
from callwarden.protocol.call_counts import CallCounts as CallCounts
from callwarden.protocol.commands import UpdateStatus
from callwarden.protocol.limits import Json


@dataclass(frozen=True)
class ModelStatus:
    id: str | None = None
    network: str | None = None
    runtime: str | None = None


@dataclass(frozen=True)
class LearningStatus:
    hours: float
    programs: int
    windows: int
    left_out: int  # novel windows that exceeded the sample's limits
    accesses: int = 0
    accesses_left_out: int = 0


@dataclass(frozen=True)
class OutboxStatus:
    streams: dict[str, int] = field(default_factory=dict)  # the last acknowledged sequence number of each
    waiting: int = 0
    dropped: int = 0
    trouble: str | None = None  # the last storage error, while it lasts


@dataclass(frozen=True)
class Health:
    state: str
    cause: str | None = None  # the reason for `state`
    session: str = ""  # the id of this run of the agent
    beat: int | None = None  # the report's number in its session; None in the last will
    time: int | None = None  # milliseconds since 1970
    period_s: float = 300
    uptime_s: int = 0
    version: str | None = None
    group: str | None = None
    firmware: str | None = None
    model: ModelStatus | None = None
    learning: LearningStatus | None = None
    source: Json | None = None
    calls: CallCounts = field(default_factory=CallCounts)
    malformed: int = 0
    log_gaps: int = 0  # positions in a followed log at which lines may be missing
    dropped_accesses: int = 0
    dropped_lifecycle_events: int = 0  # forks, execs and exits
    unknown_events: int = 0
    threads: int = 0
    evicted: int = 0
    verdicts: dict[str, int] = field(default_factory=dict)  # final ones, by label
    judged_again: int = 0  # final verdicts on processes that had one from an earlier model
    dropped_verdicts: int = 0  # with `all_verdicts`, those that the broker did not get
    findings: int = 0
    cpu_percent: float = 0
    memory_mib: float = 0  # resident
    anonymous_mib: float = 0
    peak_memory_mib: float = 0  # resident
    outbox: OutboxStatus | None = None
    key: str | None = None  # the first eight digits of the trusted signing key
    updates: list[UpdateStatus] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # faults that the agent works around

    def check_limits(self) -> None:
        """Raises ValueError. A receiver calls this before it stores any field."""
        outbox = self.outbox or OutboxStatus()
        if not self.session or not 0 < self.period_s <= 1e9 or len(outbox.streams) > 2 or len(self.updates) > 16:
            raise ValueError("health needs a session, a period_s up to 1e9, at most 2 streams and at most 16 updates")
        names = self.state, self.session, self.group, self.firmware, self.key, (self.model or ModelStatus()).id
        limits.check_lengths(limits.NAME_CHARACTERS, *names, *outbox.streams)
        limits.check_lengths(limits.TEXT_CHARACTERS, self.cause, outbox.trouble)
        limits.check_counts(*(status.release for status in self.updates))
        limits.check_counts(self.beat, self.calls.read, self.calls.dropped)
        limits.check_counts(outbox.waiting, outbox.dropped, *outbox.streams.values())


def encode_last_will(session_id: str) -> bytes:
    return orjson.dumps({"state": "lost", "session": session_id})
