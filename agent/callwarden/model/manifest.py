"""A bundle's manifest. docs/formats.md describes it.

Field names and their order are the stored format, and a bundle's id is a hash of them.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from callwarden import limits, schema
from callwarden.errors import BundleError
from callwarden.events.types import COUNTERS
from callwarden.events.vocabulary import FIRST_TOKEN

# A bundle has the lowest format that holds its detectors, so that as many agents as possible read it.
FORMAT = 1
LATEST_FORMAT = 2
BENIGN = "benign"


@dataclass(frozen=True)
class WindowShape:
    length: int
    stride: int
    span: int  # the number of consecutive windows whose features are pooled

    def __post_init__(self) -> None:
        if not (0 < self.stride <= self.length <= limits.WINDOW_CALLS and self.span > 0):
            raise ValueError(f"{self} needs 0 < stride <= length <= {limits.WINDOW_CALLS} and span > 0")


@dataclass(frozen=True)
class ModelVariant:
    """One TFLite export of a network."""

    file: str
    quantization: str
    self_test: list[list[float]]  # its outputs for the model's self-test inputs


@dataclass(frozen=True)
class ModelSpec:
    network: str
    hyperparameters: dict[str, int | float | str]
    variants: list[ModelVariant]
    self_test: list[list[float]]  # inputs

    def __post_init__(self) -> None:
        if not self.variants:
            raise ValueError(f"the model {self.network} has no variants")


@dataclass(frozen=True)
class LinearHead:
    """Maps pooled features to one logit per label."""

    weights: list[list[float]]  # [labels, features]
    bias: list[float]  # [labels]


@dataclass(frozen=True)
class ThreadModelSpec:
    """A model of a thread's n-gram counts. Its input is the count of all unlisted n-grams, then of each listed one."""

    model: ModelSpec
    patterns: list[list[int]]  # the listed n-grams of tokens

    def check_ngrams(self, calls: list[str], window: WindowShape) -> None:
        max_length = min(limits.MAX_NGRAM_LENGTH, window.length - window.stride + 1)
        tokens = range(FIRST_TOKEN + len(calls))
        are_valid = all(
            0 < len(ngram) <= max_length and all(token in tokens for token in ngram) for ngram in self.patterns
        )
        if not (are_valid and 0 < len(self.patterns) <= limits.THREAD_MODEL_NGRAMS):
            raise ValueError(
                f"a review needs 1 to {limits.THREAD_MODEL_NGRAMS} patterns of 1 to {max_length} tokens "
                f"below {len(tokens)}"
            )


@dataclass(frozen=True)
class WeightedThreadModelSpec(ThreadModelSpec):
    """A classifier's thread model whose log-odds, instead of its probabilities, are averaged with the windows'."""

    weight: float  # the windows have the rest

    def __post_init__(self) -> None:
        if not 0 < self.weight < 1:
            raise ValueError(f"a review's weight must lie between 0 and 1, not {self.weight}")


class DetectorSpec:
    """One entry of `detectors`. A subclass is a frozen dataclass with the fields `kind` and `input`."""

    kind: str
    input: str  # "calls", "counters", "table", or the type name of another event

    @property
    def models(self) -> list[ModelSpec]:
        return []

    @property
    def min_format(self) -> int:
        return FORMAT


_SpecT = TypeVar("_SpecT", bound=DetectorSpec)

SPEC_TYPES: dict[str, type[DetectorSpec]] = {}


def register_spec_type(spec_type: type[_SpecT]) -> type[_SpecT]:
    """A class decorator that lets manifests contain detectors of the class's `kind`."""
    SPEC_TYPES[spec_type.kind] = spec_type
    return spec_type


@dataclass(frozen=True, kw_only=True)
class NetworkDetectorSpec(DetectorSpec):
    model: ModelSpec
    threshold: float  # the raw output at which it alerts

    def __post_init__(self) -> None:
        if not self.threshold > 0:
            raise ValueError(f"a detector's threshold must be positive, not {self.threshold}")

    @property
    def models(self) -> list[ModelSpec]:
        return [self.model]


@dataclass(frozen=True, kw_only=True)
class SequenceDetectorSpec(NetworkDetectorSpec):
    input: Literal["calls"] = "calls"
    calls: list[str]  # normalized names, in the order of their tokens
    window: WindowShape
    review: ThreadModelSpec | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.review:
            self.review.check_ngrams(self.calls, self.window)

    @property
    def models(self) -> list[ModelSpec]:
        return [self.model, self.review.model] if self.review else [self.model]


@dataclass(frozen=True, kw_only=True)
class ClassifierSpec(NetworkDetectorSpec):
    """Predicts a malware family. Its raw output is the odds against benign."""

    labels: list[str]  # benign first, if present
    label_threshold: float  # the odds from which a family is the label, with or without an alert

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.labels) < 2 or BENIGN in self.labels[1:]:
            raise ValueError("a classifier needs two labels or more, with benign first")

    @property
    def has_benign_label(self) -> bool:
        return self.labels[0] == BENIGN


@register_spec_type
@dataclass(frozen=True, kw_only=True)
class LabelledDetectorSpec(ClassifierSpec, SequenceDetectorSpec):
    kind: Literal["labelled"] = "labelled"
    review: WeightedThreadModelSpec | ThreadModelSpec | None = None
    head: LinearHead

    @property
    def min_format(self) -> int:
        return 2 if isinstance(self.review, WeightedThreadModelSpec) else FORMAT

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.labels) == len(self.head.weights) == len(self.head.bias):
            raise ValueError(f"the head needs one row of weights and one bias for each of {len(self.labels)} labels")


@register_spec_type
@dataclass(frozen=True, kw_only=True)
class BaselineDetectorSpec(SequenceDetectorSpec):
    """Detects call sequences that a program has never made. Its raw output is the mean loss per call."""

    kind: Literal["baseline"] = "baseline"
    ignored: list[str]
    pairs: dict[str, str]  # each program's token bigrams in base64; "" stands for any program


@register_spec_type
@dataclass(frozen=True, kw_only=True)
class CountersDetectorSpec(NetworkDetectorSpec):
    """Detects CPU time that a program's other counters do not predict. Its raw output is log2 of the excess."""

    input: Literal["counters"] = "counters"
    kind: Literal["counters"] = "counters"
    programs: list[str]


@dataclass(frozen=True)
class SilencedRule:
    rule: str
    service: str


@register_spec_type
@dataclass(frozen=True, kw_only=True)
class AccessDetectorSpec(DetectorSpec):
    """Detects accesses that a service has never made. Services and programs are given by their templates."""

    input: Literal["accesses"] = "accesses"
    kind: Literal["access"] = "access"
    services: dict[str, dict[str, dict[str, list[str]]]]  # the patterns of targets, by service, program and operation
    digests: dict[str, list[str]]  # the SHA-256 values of each program
    silenced: list[SilencedRule]

    @property
    def min_format(self) -> int:
        return 2


@dataclass(frozen=True)
class Column:
    name: str
    fill: float | None  # the number imputed for a non-numeric cell; None if the column gives no number
    words: list[str]  # the categories that are one-hot encoded
    other_words: bool  # whether one more input stands for all other categories


@dataclass(frozen=True)
class LabelColumns:
    """The columns of a table that hold labels and groups, and the benign label."""

    label: str
    benign: str | None = None
    group: str | None = None


@register_spec_type
@dataclass(frozen=True, kw_only=True)
class TableDetectorSpec(ClassifierSpec):
    """Classifies rows independently. docs/tables.md describes it."""

    input: Literal["table", "counters"]
    kind: Literal["table"] = "table"
    columns: list[Column]
    steps: list[str]  # the preprocessing steps, whose fitted parameters are in the columns and the model
    labelling: LabelColumns | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input == "counters" and [column.name for column in self.columns] != list(COUNTERS):
            raise ValueError(f"a classifier of counters needs the columns {', '.join(COUNTERS)}")


@dataclass(frozen=True)
class TrainingMetadata:
    data: str  # a digest of the traces
    seed: int  # with the digest, it reproduces the split
    systems: list[str]  # the operating system releases that were recorded


@dataclass(frozen=True)
class Manifest:
    format: int
    firmware: str | None
    training: TrainingMetadata
    detectors: list[DetectorSpec]
    scores: dict[str, float]  # measured on held-out data

    def __post_init__(self) -> None:
        if not 0 < len(self.detectors) == len({detector.kind for detector in self.detectors}):
            raise ValueError("a manifest needs one or more detectors of distinct kinds")
        if len(self.detectors) > 1 and any(detector.input == "table" for detector in self.detectors):
            raise ValueError("a table detector must be the only detector in its manifest")

    def matches_device(self, firmware: str | None, system: str | None) -> bool:
        """Returns False if the device is known to run other software than was recorded."""
        if firmware and self.firmware:
            return firmware == self.firmware
        return not (system and self.training.systems) or system in self.training.systems


def parse_manifest(fields: Any) -> Manifest:
    """Raises BundleError for a manifest of a later version, and ValueError for an invalid one."""
    if not isinstance(fields, dict) or "format" not in fields:
        raise ValueError("its manifest has no format version")
    if fields["format"] not in range(FORMAT, LATEST_FORMAT + 1):
        raise BundleError(
            f"it has format {fields['format']} and this Callwarden reads up to {LATEST_FORMAT}: upgrade Callwarden"
        )
    if not isinstance(detectors := fields.get("detectors"), list):
        raise ValueError("its manifest has no list of detectors")
    return schema.build(Manifest, fields | {"detectors": [_parse_detector(detector) for detector in detectors]})


def _parse_detector(fields: Any) -> DetectorSpec:
    if not isinstance(fields, dict) or not isinstance(kind := fields.get("kind"), str):
        raise ValueError("a detector has no kind")
    if kind not in SPEC_TYPES:
        raise BundleError(f"it has a detector of kind {kind[:64]!r}, which this Callwarden lacks: upgrade Callwarden")
    return schema.build(SPEC_TYPES[kind], fields)
