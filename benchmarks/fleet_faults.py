"""Seeded faults against a real agent, console and Mosquitto with TLS.

Process faults kill them, cut the network, fill the disk and reset the clock. Storage faults damage their files.
"""

import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import click

from benchmarks.publishing import has_default_options, publish_table
from benchmarks.sample_data import train_sample_model
from callwarden.errors import StorageError
from callwarden.model.bundle import Bundle
from tests.support.fault_injector import FAULTS, FaultInjector
from tests.support.fleet_environment import open_fleet_environment
from tests.support.storage_fault_injector import StorageFaultInjector


def run_process_faults(directory, bundle, seed, fault_count, kill_at_each_step):
    """Returns whether every finding was delivered exactly once."""
    with (
        open_fleet_environment(directory) as environment,
        closing(FaultInjector(environment, bundle, seed)) as injector,
    ):
        for index in random.Random(seed).sample(range(fault_count), fault_count):
            injector.inject_fault(FAULTS[index % len(FAULTS)])
        kill_count = 0
        while kill_at_each_step and injector.inject_fault("kill_during_update", kill_count + 1):
            kill_count += 1
        deliveries = injector.count_deliveries()
    print(f"faults: {dict(injector.fault_counts)}; interrupted updates: {dict(injector.update_results)}")
    counts = {
        "Process faults": fault_count,
        "Kills during an update, one at each step": kill_count,
        "Findings that the agent stored": deliveries.stored,
        "Findings lost": deliveries.lost,
        "Findings shown twice": deliveries.duplicated,
    }
    is_complete = has_default_options("case_count", "job_count", "model")
    publish_table("process-faults", list(counts), [[f"{n:,}" for n in counts.values()]], is_complete=is_complete)
    return not deliveries.lost and not deliveries.duplicated


def run_storage_fault_share(model_path, seed, case_count, share):
    """Runs the cases that the slice `share` selects. Returns the number with each result."""
    results = Counter()
    with tempfile.TemporaryDirectory() as directory, open_fleet_environment(Path(directory)) as environment:
        injector = StorageFaultInjector(environment, Bundle.load(model_path))
        for case in injector.list_cases(case_count, seed)[share]:
            try:
                results[injector.run_case(case)] += 1
            except (AssertionError, StorageError, TimeoutError) as error:
                results["failed"] += 1
                print(f"{case}: {error!r}", flush=True)
    return results


def run_storage_faults(model_path, seed, case_count, job_count):
    """Returns whether every case passed."""
    shares = [slice(start, None, job_count) for start in range(job_count)]
    with ThreadPoolExecutor(job_count) as executor:
        results = sum(executor.map(partial(run_storage_fault_share, model_path, seed, case_count), shares), Counter())
    counts = {
        "Storage faults": results.total(),
        "Recovered automatically": results["recovered"],
        "Loss counted and reported": results["loss counted"],
        "Repaired by the operator": results["operator acted"],
        "Failed": results["failed"],
    }
    is_complete = has_default_options("fault_count", "steps", "job_count", "model")
    publish_table("storage-faults", list(counts), [counts.values()], is_complete=is_complete)
    return not results["failed"]


@click.command()
@click.option("--seed", default=0)
@click.option(
    "--faults", "fault_count", default=210, help="Process faults, in random order, equally many of each kind."
)
@click.option("--steps/--no-steps", default=True, help="Also kill the agent at each step of an update.")
@click.option("--storage-faults", "case_count", default=520, help="Cases that each damage one stored file.")
@click.option("--jobs", "job_count", default=3, help="How many storage faults run at a time.")
@click.option("--model", type=click.Path(path_type=Path), help="A bundle that was trained on the demo's recordings.")
def main(seed, fault_count, steps, case_count, job_count, model):
    with tempfile.TemporaryDirectory() as directory:
        model_path = model or train_sample_model(Path(directory))
        has_passed = True
        if fault_count or steps:
            has_passed &= run_process_faults(Path(directory), Bundle.load(model_path), seed, fault_count, steps)
        if case_count:
            has_passed &= run_storage_faults(model_path, seed, case_count, job_count)
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
