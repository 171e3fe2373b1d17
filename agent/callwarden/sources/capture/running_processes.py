"""Describes the processes that already run when a capture starts."""

from callwarden.events.batch import Batch, BatchBuilder, pack_thread_key
from callwarden.sources.capture import procfs
from callwarden.sources.capture.scope import Scope


def describe_running_processes(scope: Scope) -> Batch:
    """Returns an Exec event for each. A command has not started yet, so its scope has none."""
    batch = BatchBuilder()
    if not scope.command:
        for pid, exec_event in procfs.describe_processes(scope.list_pids()):
            batch.add_event(pack_thread_key(pid, pid), exec_event)
    return batch.build()
