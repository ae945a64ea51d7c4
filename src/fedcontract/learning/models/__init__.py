"""Models: from Keras, or written by hand."""

from fedcontract.learning.models.interfaces import BatchOutput, FunctionalModel, VariableModel
from fedcontract.learning.models.loading import from_keras_model
from fedcontract.learning.models.weights import ModelWeights

__all__ = ["BatchOutput", "FunctionalModel", "ModelWeights", "VariableModel", "from_keras_model"]
