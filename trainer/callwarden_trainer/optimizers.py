"""The gradient-descent optimizers. The search's optimizers are in callwarden_trainer.search."""

from callwarden_trainer.backend import Tensor, keras, ops
from callwarden_trainer.task import TrainingSettings

# The spectral norm of a Muon update, as a multiple of the learning rate. Keras derives it from the matrix's shape,
# which would make a padded member of a population train differently.
_MUON_UPDATE_NORM = 4.0


class ConvolutionMuon(keras.optimizers.Muon):  # type: ignore[misc, unused-ignore]
    """Unlike Keras's, it also orthogonalizes the update of a convolution's kernel."""

    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        return variable.name not in ("kernel", "recurrent_kernel") or variable.path.endswith("head/kernel")

    def zeropower_via_newtonschulz5(self, x: Tensor, steps: int) -> Tensor:
        update = super().zeropower_via_newtonschulz5(ops.reshape(x, (-1, x.shape[-1])), steps)
        return _MUON_UPDATE_NORM * ops.reshape(update, x.shape)


def create_optimizer(settings: TrainingSettings) -> keras.Optimizer:
    common = {"weight_decay": settings.weight_decay, "global_clipnorm": settings.max_gradient_norm}
    if settings.optimizer == "adam":
        return keras.optimizers.Adam(**common)
    return ConvolutionMuon(adam_weight_decay=settings.weight_decay, momentum=0.9, ns_steps=4, rms_rate=None, **common)
