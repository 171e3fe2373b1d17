"""Intrusion stand-ins and ordinary events on a simulated terminal: `sudo python -m benchmarks.intrusions`.

Needs root, cgroup v2, overlayfs, a Debian mirror, and Debian's bubblewrap, iproute2, mmdebstrap and openssh-client.
Training takes about 7 minutes, and each half of the scenarios about 6. README.md in this package has the details.
"""

import argparse
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.intrusions import report
from benchmarks.intrusions.agent import Configuration, inspect_installation
from benchmarks.intrusions.errors import BenchmarkError
from benchmarks.intrusions.image import build_image
from benchmarks.intrusions.isolation import create_cgroup, enter_namespaces
from benchmarks.intrusions.runner import Runner
from benchmarks.intrusions.scenario import SPLITS, Scenario, load_scenarios
from benchmarks.intrusions.testbed import Host
from benchmarks.intrusions.training import create_configurations, prepare_model

REQUIRED_PROGRAMS = {"bwrap": "bubblewrap", "ip": "iproute2", "mmdebstrap": "mmdebstrap", "ssh": "openssh-client"}
OWN_EXECUTABLE = Path(sys.executable).with_name("callwarden").resolve()
# The options with which each table of docs/benchmarks.md is published, beside `--seed 0` and no `--scenario`.
PUBLISHED_SCENARIO_OPTIONS = {"split": "held-out", "detectors": ["all", "rules", "each"]}
PUBLISHED_QUIET_OPTIONS = {"quiet_minutes": 30, "detectors": ["all", "rules"]}

log = logging.getLogger(__name__)


def parse_arguments() -> argparse.Namespace:
    def parse_path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(prog="python -m benchmarks.intrusions", description=__doc__)
    parser.add_argument(
        "--callwarden",
        type=parse_path,
        default=OWN_EXECUTABLE,
        metavar="PATH",
        help="the executable to measure (default: this environment's)",
    )
    parser.add_argument("--split", choices=SPLITS, default=SPLITS[0])
    parser.add_argument("--scenario", nargs="+", metavar="NAME", help="play only these scenarios of the split")
    parser.add_argument(
        "--detectors",
        nargs="+",
        default=["all"],
        metavar="NAME",
        help="all (default); rules; the kind of one detector in the bundle; or each, for every one of them alone",
    )
    parser.add_argument(
        "--work-dir", type=parse_path, metavar="DIR", help="keep and reuse the image, the recordings and the bundle"
    )
    parser.add_argument("--output", type=parse_path, metavar="FILE", help="the JSON results (default: under build/)")
    parser.add_argument("--seed", type=int, default=0, help="seeds the loads")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quiet-minutes", type=float, metavar="N", help="measure ordinary load in place of scenarios")
    mode.add_argument("--record-scenarios", type=parse_path, metavar="DIR", help="save a recording of each scenario")
    mode.add_argument("--train-only", action="store_true", help="stop after training")
    mode.add_argument("--verify-only", action="store_true", help="check the postconditions, with no agent")
    arguments = parser.parse_args()
    if arguments.quiet_minutes is not None and not 0 < arguments.quiet_minutes <= 24 * 60:
        parser.error(f"--quiet-minutes must be above 0 and at most 1440, got {arguments.quiet_minutes:g}")
    if arguments.train_only and not arguments.work_dir:
        parser.error("--train-only needs --work-dir")
    if os.geteuid() != 0:
        parser.error("namespaces and live capture need root")
    if missing := [package for program, package in REQUIRED_PROGRAMS.items() if not shutil.which(program)]:
        parser.error(f"install Debian's {', '.join(missing)}")
    return arguments


def has_options(arguments: argparse.Namespace, expected: dict[str, object]) -> bool:
    defaults = {"callwarden": OWN_EXECUTABLE, "scenario": None, "seed": 0}
    return all(getattr(arguments, name) == value for name, value in (defaults | expected).items())


def select_scenarios(split: str, names: Sequence[str] | None) -> list[Scenario]:
    scenarios = load_scenarios(split)
    if unknown := set(names or ()) - {scenario.name for scenario in scenarios}:
        raise BenchmarkError(f"the {split} split has no scenario named {', '.join(sorted(unknown))}")
    return [scenario for scenario in scenarios if not names or scenario.name in names]


def run_benchmark(arguments: argparse.Namespace, temporary_directory: Path) -> None:
    scenarios = select_scenarios(arguments.split, arguments.scenario)
    installation = inspect_installation(arguments.callwarden)
    work_directory = arguments.work_dir or temporary_directory
    image = build_image(work_directory / "image")
    enter_namespaces()
    with create_cgroup() as cgroup:
        host = Host(image, temporary_directory / "scratch", cgroup)
        runner = Runner(host, installation, arguments.seed)
        if arguments.record_scenarios:
            runner.record_scenarios(scenarios, arguments.record_scenarios)
            return
        detector_names = [] if arguments.verify_only else arguments.detectors
        needs_model = arguments.train_only or any(name != "rules" for name in detector_names)
        model = prepare_model(host, installation, work_directory, arguments.seed) if needs_model else None
        if arguments.train_only:
            return
        configurations = create_configurations(detector_names, installation, model)
        if arguments.quiet_minutes:
            report_quiet_period(runner, configurations, arguments)
        else:
            report_scenarios(runner, scenarios, configurations, arguments)


def report_scenarios(
    runner: Runner,
    scenarios: Sequence[Scenario],
    configurations: Sequence[Configuration],
    arguments: argparse.Namespace,
) -> None:
    results = []
    for number, scenario in enumerate(scenarios, 1):
        log.info("scenario %d of %d", number, len(scenarios))
        results.append(runner.measure_scenario(scenario, configurations))
    failures = [f"{result.name}: {result.error}" for result in results if result.error]
    if totals := {entry.name: report.compute_totals(results, entry.name) for entry in configurations}:
        for name in totals:
            print(report.format_scenarios(results, name))
        save_results(arguments, arguments.split, {"totals": totals, "scenarios": list(map(asdict, results))})
        report.publish_totals(totals, is_complete=has_options(arguments, PUBLISHED_SCENARIO_OPTIONS) and not failures)
    if failures:
        raise BenchmarkError("\n  ".join([f"{len(failures)} scenarios did not have their effect:", *failures]))
    log.info("all %d scenarios met their postconditions", len(results))


def report_quiet_period(runner: Runner, configurations: Sequence[Configuration], arguments: argparse.Namespace) -> None:
    result = runner.measure_quiet_period(arguments.quiet_minutes, configurations)
    save_results(arguments, "quiet", asdict(result))
    is_complete = has_options(arguments, PUBLISHED_QUIET_OPTIONS) and not result.load_errors
    report.publish_quiet_period(result, is_complete=is_complete)
    if result.load_errors:
        raise BenchmarkError(f"{len(result.load_errors)} requests failed; the first: {result.load_errors[0]}")


def save_results(arguments: argparse.Namespace, mode: str, results: dict[str, object]) -> None:
    output_file = arguments.output or Path(f"build/intrusions-{mode}.json")
    output_file.parent.mkdir(parents=True, exist_ok=True)
    header = {"callwarden": str(arguments.callwarden), "mode": mode, "seed": arguments.seed}
    output_file.write_text(json.dumps(header | results, indent=2) + "\n")
    log.info("saved %s", output_file)


def main() -> None:
    arguments = parse_arguments()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X")
    for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="callwarden-intrusions-") as directory:
            run_benchmark(arguments, Path(directory).resolve())
    except (BenchmarkError, OSError, subprocess.SubprocessError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
