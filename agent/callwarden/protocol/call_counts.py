"""`calls` in a health report. The pipeline fills it, and `scan` starts faster without the rest of that message."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallCounts:
    """read = scored + filtered + dropped + waiting, at all times."""

    read: int = 0
    scored: int = 0
    filtered: int = 0  # compressed repeats, ignored calls, and the calls of allowed programs
    dropped: int = 0
    waiting: int = 0
