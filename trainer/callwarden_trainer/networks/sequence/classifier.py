"""A network with its head, which pools windows as callwarden.detection.sequence.accumulator does."""

from collections.abc import Sequence

from callwarden.model.manifest import BENIGN
from callwarden_trainer.backend import Tensor, keras, layers, ops
from callwarden_trainer.networks.dropout import draw_dropout_factors
from callwarden_trainer.networks.sequence.base import SequenceNetwork


class TraceClassifier(keras.Model):
    """Maps the inputs of a TraceBatch to log-probabilities [traces, labels]."""

    def __init__(self, network: SequenceNetwork, labels: Sequence[str]) -> None:
        super().__init__()
        self.network = network
        self.has_benign_label = labels[0] == BENIGN
        # A variable, so that one compiled step serves every rate.
        self.dropout_rate = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.seed_generator = keras.random.SeedGenerator()
        self.head = layers.Dense(len(labels), name="head")

    def call(self, inputs: tuple[Tensor, Tensor, Tensor], training: bool = False) -> Tensor:
        windows, span_starts, trace_windows = inputs
        features = self._pool_spans(self.network(windows, training=training), span_starts)
        if training:
            features = self._apply_dropout(features, span_starts)
        logits = self.head(features)  # [windows, labels]
        if not self.has_benign_label:
            return ops.mean(ops.take(ops.log_softmax(logits), trace_windows, axis=0), axis=1)
        malicious_logits = ops.logsumexp(logits[:, 1:], axis=1, keepdims=True)
        log_odds = ops.max(ops.take(malicious_logits - logits[:, :1], trace_windows, axis=0), axis=1)
        family_scores = ops.mean(ops.take(logits[:, 1:] - malicious_logits, trace_windows, axis=0), axis=1)
        return ops.concatenate([ops.log_sigmoid(-log_odds), ops.log_sigmoid(log_odds) + family_scores], axis=1)

    def _pool_spans(self, features: Tensor, span_starts: Tensor) -> Tensor:
        """Returns the running maximum within each span, in log2(span) steps."""
        indexes = ops.arange(ops.shape(span_starts)[0], dtype="int32")
        distance = 1
        while distance < self.network.window.span:
            features = ops.maximum(features, ops.take(features, ops.maximum(indexes - distance, span_starts), axis=0))
            distance *= 2
        return features

    def _apply_dropout(self, features: Tensor, span_starts: Tensor) -> Tensor:
        """A span shares one mask. With a mask for each window, the maximum over windows would select the noise."""
        factors = draw_dropout_factors(features, self.dropout_rate, self.seed_generator)
        return features * ops.take(factors, span_starts, axis=0)
