"""The demo's recordings as a DATA directory, so that benchmarks need no public data."""

import subprocess
import sys
from pathlib import Path

from callwarden_trainer.demo import samples

CALLWARDEN = [sys.executable, "-m", "callwarden"]
# Has tflite-runtime, the runtime of 32-bit ARM devices.
TFLITE_PYTHON = Path(__file__).parent.parent / ".venv-tflite/bin/python"


def write_sample_data(directory):
    """Writes each run in several lengths, which gives enough traces for a thread model. Returns `directory`."""
    for name in samples.ALL_PROGRAMS:
        for run_index, calls in enumerate(samples.load_recorded_runs(name)):
            run_directory = directory / samples.get_label(name) / f"{name}-{run_index}"
            run_directory.mkdir(parents=True)
            for trace_index in range(8):
                length = 200 + 40 * trace_index + run_index
                (run_directory / f"{trace_index}.txt").write_text("\n".join(calls[-length:]))
    return directory


def train_sample_model(directory):
    """Returns the path of a bundle with the default settings. Its speed does not depend on the number of epochs."""
    model_path = directory / "model.cwb"
    command = [*CALLWARDEN, "train", write_sample_data(directory / "data"), "-o", model_path, "--epochs", "4"]
    subprocess.run(command, check=True, capture_output=True)
    return model_path
