"""Models: from Keras, PyTorch or JAX, or written by hand."""

from fedcontract.compat.missing import explain_missing
from fedcontract.learning.models.files import WeightNames
from fedcontract.learning.models.jax.model import JaxModel
from fedcontract.learning.models.loading import (
    from_keras_model,
    from_torch_model,
    functional_model_from_keras,
)
from fedcontract.learning.models.tensorflow.interfaces import (
    BatchOutput,
    FunctionalModel,
    VariableModel,
)
from fedcontract.learning.models.weights import ModelWeights

__all__ = [
    "BatchOutput",
    "FunctionalModel",
    "JaxModel",
    "ModelWeights",
    "VariableModel",
    "WeightNames",
    "from_keras_model",
    "from_torch_model",
    "functional_model_from_keras",
]

__getattr__ = explain_missing(__name__)
