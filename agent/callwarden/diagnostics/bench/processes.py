"""The measurements that need a child process."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from callwarden.errors import CaptureError
from callwarden.events.vocabulary import Vocabulary
from callwarden.sources.capture import LiveSource
from callwarden.sources.capture.scope import Scope
from callwarden.system.profile import Profile

# Writes the nanoseconds that a call takes, in the fastest of several bursts that each fit the kernel's ring.
_CALL_TIMING_SCRIPT = """
import os, sys, time, timeit
bursts = [(time.sleep(0.11), timeit.timeit(os.getppid, number=5000))[1] for _ in range(6)]
open(sys.argv[1], "w").write(str(min(bursts) / 5000 * 1e9))
"""


def measure_startup_seconds(model: Path, call: str) -> float:
    """Returns the time from starting `scan` to its first verdict."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "callwarden", "scan", "-", "--format=names", f"--model={model}"]
    subprocess.run(command, input=call.encode(), capture_output=True, check=False)
    return time.perf_counter() - start_time


def measure_capture_overhead(profile: Profile) -> tuple[str, float] | None:
    """Returns the capture's name and the nanoseconds that it adds to a call, or None if no capture works."""
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-ISc", _CALL_TIMING_SCRIPT, file.name]
        subprocess.run(command, check=True)
        untraced_ns = float(Path(file.name).read_text())
        try:
            source = LiveSource(Scope(command=command), Vocabulary(), profile.sources, profile.kernel_ring_kib << 10)
        except CaptureError:
            return None
        for _ in source.read_batches(lambda: False):
            pass
        return source.name, max(float(Path(file.name).read_text()) - untraced_ns, 0)
