"""Decides when a finding that has changed is sent."""

import heapq
from itertools import count

from callwarden.protocol.ocsf import Activity
from callwarden.reporting.finding import Finding

# The interval between updates doubles with each revision, up to the maximum. An urgent one waits only the minimum.
_MIN_INTERVAL_SECONDS = 1.0
_MAX_INTERVAL_SECONDS = 300.0
# One token bucket limits the revisions of all findings that are sent before the minimum interval has passed.
MAX_IMMEDIATE_REVISIONS = 16
IMMEDIATE_REVISIONS_PER_SECOND = 5.0


class FindingScheduler:
    def __init__(self) -> None:
        self.created_count = 0
        self._heap: list[tuple[float, int, Finding]] = []
        self._tie_breakers = count()
        self._token_count = float(MAX_IMMEDIATE_REVISIONS)
        self._refill_time = 0.0

    def schedule(self, finding: Finding, *, urgent: bool) -> None:
        backoff = 1 if urgent else 2 ** min(finding.revision, 16)
        self._set_due_time(finding, finding.sent_time + min(backoff * _MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS))

    def schedule_immediately(self, finding: Finding, now: float) -> None:
        """If the token bucket is empty, `finding` is scheduled as an urgent one."""
        self.schedule(finding, urgent=True)
        refill = (now - self._refill_time) * IMMEDIATE_REVISIONS_PER_SECOND
        self._token_count = min(self._token_count + refill, MAX_IMMEDIATE_REVISIONS)
        self._refill_time = now
        if self._token_count >= 1 and self._set_due_time(finding, now):
            self._token_count -= 1

    def pop_due_findings(self, now: float) -> list[tuple[Activity, Finding]]:
        """With `now` at infinity, returns every unsent change."""
        changes = []
        while self._heap and self._heap[0][0] <= now:
            due_time, _, finding = heapq.heappop(self._heap)
            if due_time != finding.due_time:  # it has been rescheduled
                continue
            finding.due_time = None
            if not finding.is_retracted:
                changes.append((Activity.UPDATE if finding.revision else Activity.CREATE, finding))
            elif finding.revision:
                changes.append((Activity.CLOSE, finding))
            else:  # retracted before it was sent
                continue
            self.created_count += not finding.revision
            finding.revision += 1
            finding.sent_time = now
        return changes

    def _set_due_time(self, finding: Finding, due_time: float) -> bool:
        """Returns False, and changes nothing, if `finding` is already due by then."""
        if finding.due_time is not None and finding.due_time <= due_time:
            return False
        finding.due_time = due_time
        heapq.heappush(self._heap, (due_time, next(self._tie_breakers), finding))
        return True
