"""Formats results as Markdown, and publishes the totals."""

from collections.abc import Sequence

from benchmarks.intrusions.findings import MIN_ALERT_SEVERITY, Outcome
from benchmarks.intrusions.runner import QuietResult, ScenarioResult
from benchmarks.publishing import format_markdown_table, publish_table

DEADLINE_SECONDS = 2
_TITLES = {
    "all": "All, the default",
    "rules": "Rules, with no model",
    "access": "Access baseline",
    "baseline": "Sequence model",
    "counters": "Counters",
}


def compute_totals(results: Sequence[ScenarioResult], configuration: str) -> dict[str, float | None]:
    played = [result for result in results if not result.error]
    intrusions = [result.outcomes[configuration] for result in played if result.target]
    events = [result.outcomes[configuration] for result in played if not result.target]
    target_delays = [outcome.target_seconds for outcome in intrusions if outcome.target_seconds is not None]
    return {
        "intrusions": len(intrusions),
        "alerted": sum(outcome.alert_count > 0 for outcome in intrusions),
        "named_target": len(target_delays),
        f"named_target_within_{DEADLINE_SECONDS}_s": sum(delay <= DEADLINE_SECONDS for delay in target_delays),
        "max_target_seconds": max(target_delays, default=None),
        "ordinary_events": len(events),
        "ordinary_events_alerted": sum(outcome.alert_count > 0 for outcome in events),
        "background_alerts": sum(outcome.background_alert_count for outcome in [*intrusions, *events]),
    }


def format_scenarios(results: Sequence[ScenarioResult], configuration: str) -> str:
    headers = ["Scenario", "Kind", "Target", "Alerted", "Seconds", "Names target", "Severity", "Detectors"]
    rows = [
        [result.name, result.kind, result.target, *_format_outcome(result.outcomes[configuration], result.target)]
        for result in results
        if not result.error
    ]
    return f"## Scenarios: {configuration}\n\n{format_markdown_table(headers, rows)}\n"


def publish_totals(totals: dict[str, dict[str, float | None]], *, is_complete: bool) -> None:
    headers = [
        *("Detectors", "Intrusions that alert", f"And name their target within {DEADLINE_SECONDS} s"),
        *("Slowest to name it, s", "Ordinary events that alert", "Background alerts"),
    ]
    rows = [
        [
            _TITLES.get(configuration, configuration),
            f"{counts['alerted']} of {counts['intrusions']}",
            counts[f"named_target_within_{DEADLINE_SECONDS}_s"],
            _format_seconds(counts["max_target_seconds"]),
            f"{counts['ordinary_events_alerted']} of {counts['ordinary_events']}",
            counts["background_alerts"],
        ]
        for configuration, counts in totals.items()
    ]
    publish_table("intrusions", headers, rows, is_complete=is_complete)


def publish_quiet_period(result: QuietResult, *, is_complete: bool) -> None:
    headers = ["Detectors", "Minutes", "New loads", "Alerts", "Findings"]
    rows = [
        [_TITLES.get(name, name), f"{result.minutes:g}", result.load_count, outcome.alert_count, len(outcome.findings)]
        for name, outcome in result.outcomes.items()
    ]
    publish_table("intrusions-quiet", headers, rows, is_complete=is_complete)
    for name, outcome in result.outcomes.items():
        for finding in outcome.findings:
            if finding["severity_id"] >= MIN_ALERT_SEVERITY:
                print(f"- {name}: {finding['finding_info']['title']}")


def _format_seconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:.2f}"


def _format_outcome(outcome: Outcome, target: str | None) -> list[object]:
    alert_delay = _format_seconds(outcome.alert_seconds)
    naming = "no" if target else None
    if outcome.target_seconds is not None:
        naming = f"at {outcome.target_seconds:.2f} s"
    return ["yes" if outcome.alert_count else "no", alert_delay, naming, outcome.severity, ", ".join(outcome.detectors)]
