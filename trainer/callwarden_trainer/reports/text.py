"""Evaluations and calibrations as tables and as plain text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from callwarden.model.manifest import BENIGN
from callwarden.terminal import format_table
from callwarden_trainer.evaluation.false_alerts import Calibration
from callwarden_trainer.evaluation.manifest_scores import decode_teacher_scores
from callwarden_trainer.evaluation.metrics import Evaluation


@dataclass(frozen=True)
class ReportTable:
    """The first column holds names, and the others hold values."""

    rows: Sequence[Sequence[str]]
    headers: Sequence[str] = ()

    def format_text(self) -> str:
        return format_table(self.rows, self.headers, right_aligned=range(1, len(self.rows[0])))


def format_metric(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4f}"


def create_class_table(evaluation: Evaluation) -> ReportTable:
    rows = [
        [label, *map(format_metric, (metrics.precision, metrics.recall, metrics.f1)), str(metrics.sample_count)]
        for label, metrics in evaluation.classes.items()
    ]
    return ReportTable(rows, ["Label", "Precision", "Recall", "F1", evaluation.sample_unit.title()])


def create_summary_table(evaluation: Evaluation) -> ReportTable:
    unit = evaluation.sample_unit
    malicious_count = sum(metrics.sample_count for label, metrics in evaluation.classes.items() if label != BENIGN)
    benign_count = evaluation.sample_count - malicious_count
    rows = [
        ["Macro-F1", format_metric(evaluation.macro_f1)],
        ["Weighted F1", format_metric(evaluation.weighted_f1)],
        ["Accuracy", format_metric(evaluation.accuracy)],
        ["AUC", format_metric(evaluation.auc)],
        ["Detection at 1% false alarms", format_metric(evaluation.detection_at_1_percent)],
        [f"Benign {unit} that alert", f"{evaluation.false_alert_count} of {benign_count}"],
        [f"Attack {unit} that alert", f"{evaluation.true_alert_count} of {malicious_count}"],
    ]
    run_count = evaluation.malicious_run_count
    if run_count < malicious_count:
        rows.append(["Attack runs with an alert", f"{evaluation.detected_run_count} of {run_count}"])
    return ReportTable(rows)


def create_teacher_table(manifest_scores: Mapping[str, float]) -> ReportTable | None:
    """Lists the teachers and then the bundle itself. Returns None if the bundle had no teacher."""
    scores = decode_teacher_scores(manifest_scores)
    if not scores:
        return None
    scores["This bundle"] = manifest_scores["macro_f1"], manifest_scores["accuracy"]
    rows = [[name, *map(format_metric, metrics)] for name, metrics in scores.items()]
    return ReportTable(rows, ["Teacher", "Macro-F1", "Accuracy"])


def format_evaluation(evaluation: Evaluation) -> str:
    pairs = zip(evaluation.classes, evaluation.confusion_matrix, strict=True)
    confusion_rows = [[label, *map(str, counts)] for label, counts in pairs]
    confusion_table = ReportTable(confusion_rows, ["Label \\ verdict", *evaluation.labels])
    tables = (create_class_table(evaluation), create_summary_table(evaluation), confusion_table)
    return "\n\n".join(table.format_text() for table in tables)


def format_calibration(calibration: Calibration) -> str:
    budget = calibration.budget
    bound = calibration.rate_bound
    if calibration.hours is None:
        target_rate = budget.per_process
        rate_unit = "per process"
        observed = f"{calibration.trace_count:,} benign traces"
        required = f"{math.ceil(calibration.trace_count * bound / target_rate):,} such traces"
    else:
        target_rate = budget.per_day
        rate_unit = f"a day on {budget.fleet_size:,} devices"
        observed = f"{calibration.hours:.2f} hours"
        required = f"{math.ceil(calibration.hours * bound / target_rate):,} such hours, from any number of devices,"
    bound_text = f"{bound:.2g}" if bound < 10 else f"{bound:,.0f}"
    lines = [
        f"False alerts in {observed} that training did not see: {calibration.alert_count}",
        f"With 95% confidence that is at most {bound_text} {rate_unit}; the budget is {target_rate:g}",
    ]
    if bound > target_rate and calibration.trace_count:
        lines.append(f"Twice the data halves that bound. Showing the budget takes {required} with no further alert")
    if unknown_count := calibration.unknown_program_count:
        lines.append(f"{unknown_count:,} held-out traces ran programs that the others lack: record more to find more")
    return "\n".join(lines)
