"""`scan`."""

import atexit
import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from callwarden.cli import options
from callwarden.cli.inputs import Inputs
from callwarden.errors import InputError, SettingError
from callwarden.terminal import escape_unprintable

if TYPE_CHECKING:
    from callwarden.detection.policy import Policy
    from callwarden.detection.verdict import Verdict
    from callwarden.model.bundle import Bundle
    from callwarden.tabular.classifier import TableClassifier

# More objects than one batch holds. Those are freed by their reference counts, so collecting them only takes time.
_GC_THRESHOLD = 50_000


def format_verdict(verdict: "Verdict") -> str:
    process = verdict.process
    origin = f"{process.input_name}  {process.program}" if process.program else process.input_name
    status = "ALERT" if verdict.alert else "ok" if verdict.label in ("benign", "allowed") else "doubt"
    row = f"{status:5}  {verdict.label:12} {verdict.score:6.4f} {process.pid:8} {verdict.call_count:9}  {origin}"
    return "\n".join(map(escape_unprintable, [row, *(f"{'':7}- {reason}" for reason in verdict.reasons)]))


def _scan_tables(
    classifier: "TableClassifier", source: Inputs, threshold: float, as_json: bool, features: bool
) -> bool:
    """Prints a line for each row. Returns whether any alerts."""
    from callwarden.tabular import scan

    labels = classifier.spec.labels
    has_alert = False
    for index, scored in enumerate(scan.score_tables(classifier, source.paths, source.report_error)):
        alerts = scored.find_alerts(threshold)
        has_alert |= bool(alerts.any())
        if as_json:
            sys.stdout.buffer.write(scan.format_json(scored, labels, alerts, features=features))
            continue
        if index == 0:
            sys.stdout.buffer.write(scan.TEXT_HEADER)
        sys.stdout.buffer.write(scan.format_text(scored, labels, alerts))
    sys.stdout.flush()
    return has_alert


def _scan_processes(
    bundle: "Bundle | None", model_path: Path | None, source: Inputs, policy: "Policy", as_json: bool
) -> bool:
    """Prints each process's verdict as it is reached. Returns whether any alerts."""
    import orjson

    from callwarden.detection.pipeline import Pipeline
    from callwarden.detection.verdict import UNKNOWN_CALLS

    verdict_count = 0
    has_alert = False
    unscored_count = 0
    first_unscored = None
    pipeline = Pipeline(bundle, source.options.vocabulary, policy=policy)
    for verdict in pipeline.scan(source):
        if verdict.label == UNKNOWN_CALLS:
            unscored_count += 1
            first_unscored = first_unscored or verdict.process
            continue
        if not verdict_count and not as_json:
            print(f"{'':5}  {'LABEL':12} {'SCORE':>6} {'PID':>8} {'CALLS':>9}  INPUT")
        print(orjson.dumps(verdict.to_json()).decode() if as_json else format_verdict(verdict))
        verdict_count += 1
        has_alert |= verdict.alert
    sys.stdout.flush()
    pipeline.check_targets()
    if first_unscored and bundle:
        others = f" and {unscored_count - 1} other processes" if unscored_count > 1 else ""
        raise InputError(
            f"{first_unscored.input_name}: no verdict for pid {first_unscored.pid}{others}, since most of the calls "
            f"are not in the model's vocabulary, which has ones like {', '.join(bundle.calls[:3])}"
        )
    if not verdict_count and not source.has_failed:
        raise InputError(f"{model_path or 'the rule set'} has no detector for the events in these inputs")
    return has_alert


@click.command()
@options.inputs
@options.optional_model
@options.policy
@options.as_json
@click.option("--features", is_flag=True, help="Add the output of a dbn's bottleneck to each row's JSON.")
@options.add_parser_options
def scan(
    inputs: tuple[Path, ...],
    model: Path | None,
    policy: Path | None,
    as_json: bool,
    features: bool,
    **parser_flags: Any,
) -> int:
    """Give one verdict for each process, or for each row of a table.

    An INPUT is a file, a directory, or - for standard input. Exits with 0 if all are clean, 1 on
    findings and 2 on an error.
    """
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # the collections at exit would visit the objects of every module

    from callwarden.detection.policy import Policy
    from callwarden.model.bundle import Bundle
    from callwarden.tabular.classifier import TableClassifier

    source = Inputs(inputs, **parser_flags)
    bundle = Bundle.load(model) if model else None
    classifier = TableClassifier.from_bundle(bundle) if bundle and bundle.table else None
    if features and not (classifier and classifier.feature_count):
        raise SettingError("--features needs a bundle that was trained on a table with --network dbn")
    if classifier:
        has_alert = _scan_tables(classifier, source, Policy.load(policy).threshold, as_json or features, features)
    else:
        has_alert = _scan_processes(bundle, model, source, Policy.load(policy), as_json)
    return 2 if source.has_failed else int(has_alert)
