"""The devices that a rollout has reached, and the state of the release on each. The table is `members`."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

import msgspec

from callwarden.protocol.commands import RELEASE_KINDS, UpdateStatus
from callwarden_fleet.registry.database import Database, detect_corruption, query_rows

TARGET_STATES = ("offered", "fetching", "probation", "active", "refused", "reverted", "failed")
# In these states the device has committed the release's number, so it will not install that release again.
INSTALLED_STATES = ("probation", "active", "reverted", "failed")
PENDING_STATES = ("offered", "fetching")
FAILED_STATES = ("refused", "reverted", "failed")
_IS_FAILURE = f"(state IN {FAILED_STATES} OR timed_out)"


@dataclass(frozen=True)
class RolloutTarget:
    device_id: str
    state: str  # one of TARGET_STATES
    reason: str | None
    finding_count: int  # during the canary period
    expected_finding_count: float
    is_ignored: bool  # the operator has resumed the rollout since it reached this device
    has_timed_out: bool

    @property
    def is_installed(self) -> bool:
        return self.state in INSTALLED_STATES

    @property
    def is_in_use(self) -> bool:
        """Unless the device has installed a later release."""
        return self.is_installed and self.state != "reverted"

    @property
    def has_failed(self) -> bool:
        return self.state in FAILED_STATES

    def describe_failure(self) -> str:
        return self.reason or (self.state if self.has_failed else f"it is stuck at {self.state}")

    @property
    def is_pending(self) -> bool:
        return self.state in PENDING_STATES


def list_targets(database: Database, release_number: int) -> list[RolloutTarget]:
    return _select_targets(database, "release = ?", release_number)


def list_target_ids(database: Database, release_number: int, states: tuple[str, ...] = TARGET_STATES) -> list[str]:
    query = f"SELECT json_group_array(device) FROM members WHERE release = ? AND state IN {states}"
    with detect_corruption("members"):
        return msgspec.json.decode(database.execute(query, [release_number]).fetchone()[0], type=list[str])


def list_failures(database: Database, release_number: int, offset: int, limit: int) -> list[RolloutTarget]:
    """Includes the devices that are stuck."""
    return _select_targets(database, f"release = ? AND {_IS_FAILURE} LIMIT ? OFFSET ?", release_number, limit, offset)


def count_failures(database: Database, release_number: int) -> int:
    query = f"SELECT count(*) FROM members WHERE release = ? AND {_IS_FAILURE}"
    return database.execute(query, [release_number]).fetchone()[0]


def get_target(database: Database, release_number: int, device_id: str) -> RolloutTarget | None:
    return next(iter(_select_targets(database, "release = ? AND device = ?", release_number, device_id)), None)


def count_by_state(database: Database, release_number: int) -> dict[str, int]:
    # GROUP BY sorts its rows, so the state that most devices have is counted separately.
    query = """
        SELECT 'active', count(*) FROM members WHERE release = ?1 AND state = 'active'
        UNION ALL SELECT state, count(*) FROM members WHERE release = ?1 AND state != 'active' GROUP BY state
    """
    return dict.fromkeys(TARGET_STATES, 0) | dict(query_rows(database, tuple[str, int], query, release_number))


def add_targets(database: Database, release_number: int, device_ids: Iterable[str]) -> None:
    rows = [(release_number, device_id) for device_id in device_ids]
    database.executemany("INSERT INTO members (release, device) VALUES (?, ?)", rows)


def ignore_failures(database: Database, release_number: int) -> None:
    database.execute("UPDATE members SET forgiven = 1 WHERE release = ?", [release_number])


def mark_timed_out(database: Database, release_number: int, targets: Iterable[RolloutTarget]) -> None:
    rows = [(release_number, target.device_id) for target in targets if not target.has_timed_out]
    database.executemany("UPDATE members SET timed_out = 1 WHERE release = ? AND device = ?", rows)


def mark_refused(database: Database, release_number: int, kind: str, device_id: str, reason: str) -> None:
    query = """
        UPDATE members SET state = 'refused', cause = ?
        WHERE device = ? AND release = (SELECT number FROM releases WHERE number = ? AND kind = ?)
    """
    database.execute(query, [reason, device_id, release_number, kind])


def record_update_statuses(database: Database, device_id: str, statuses: Sequence[UpdateStatus]) -> None:
    for status in statuses:
        _record_update_status(database, device_id, status)
    for kind in RELEASE_KINDS:
        installed = [status.release for status in statuses if status.kind == kind and status.state in INSTALLED_STATES]
        _remove_newer_installations(database, device_id, kind, max(installed, default=0))


def _select_targets(database: Database, condition: str, *values: object) -> list[RolloutTarget]:
    query = f"SELECT device, state, cause, findings, usual, forgiven, timed_out FROM members WHERE {condition}"
    rows = query_rows(database, tuple[str, str, str | None, int, float, int, int], query, *values)
    return [RolloutTarget(*row[:5], is_ignored=bool(row[5]), has_timed_out=bool(row[6])) for row in rows]


def _record_update_status(database: Database, device_id: str, status: UpdateStatus) -> None:
    # A device refuses a replay of a release that it has installed, which must not overwrite the result.
    query = f"""
        UPDATE members SET state = :state, cause = :cause, findings = max(:findings, 0), usual = max(:usual, 0),
            timed_out = timed_out AND state = :state
        WHERE device = :device
            AND release = (SELECT number FROM releases WHERE number = :release AND kind = :kind)
            AND (:state IN {INSTALLED_STATES} OR state NOT IN {INSTALLED_STATES})
    """
    database.execute(query, asdict(status) | {"device": device_id})


def _remove_newer_installations(database: Database, device_id: str, kind: str, installed_number: int) -> None:
    """A device that has lost its state must be offered its releases again."""
    query = f"""
        DELETE FROM members
        WHERE device = ? AND state IN {INSTALLED_STATES}
            AND release IN (SELECT number FROM releases WHERE kind = ? AND number > ?)
    """
    database.execute(query, [device_id, kind, installed_number])
