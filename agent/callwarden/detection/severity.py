"""Maps between evidence and OCSF's severity, so that scores and severities rank alike."""

from callwarden.protocol.detections import Severity

# The lowest evidence of each severity. No network's output reaches CRITICAL, whose score rounds to 1.
_MIN_EVIDENCE = {Severity.CRITICAL: 1e100, Severity.HIGH: 2.0, Severity.MEDIUM: 1.0, Severity.LOW: 0.5}
# For the detectors that give a severity and measure nothing. The scores are 0.2, 0.43, 0.6, 0.95 and 1.
SEVERITY_EVIDENCE: dict[int, float] = {
    Severity.INFORMATIONAL: 0.25,
    Severity.LOW: 0.75,
    Severity.MEDIUM: 1.5,
    Severity.HIGH: 19.0,
    Severity.CRITICAL: 1e100,
}


def compute_severity(evidence: float, threshold: float) -> Severity:
    """The result is MEDIUM or higher exactly if `evidence` reaches `threshold`, the policy's."""
    severity = next((level for level, minimum in _MIN_EVIDENCE.items() if evidence >= minimum), Severity.INFORMATIONAL)
    return max(severity, Severity.MEDIUM) if evidence >= threshold else min(severity, Severity.LOW)
