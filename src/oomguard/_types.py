"""Names for the values of TensorFlow and Keras, which ship no type information."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:  # Under `oomguard run`, NumPy must not load before the script sets it up.
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
Shape: TypeAlias = tuple[int, ...]

AnyTensor: TypeAlias = Any  # Dense, ragged or sparse.
Gradient: TypeAlias = Any  # A `tf.Tensor`, or `tf.IndexedSlices` if it is sparse.
Variable: TypeAlias = Any  # A `tf.Variable`, or the Keras variable that wraps one.
Nest: TypeAlias = Any  # Tuples, lists and dictionaries of tensors: a batch, or a step's outputs.
ConcreteFunction: TypeAlias = Any  # One trace of a `tf.function`.
ConfigProto: TypeAlias = Any
Estimator: TypeAlias = Any

# From Keras 2 or from Keras 3, whose classes are unrelated.
Model: TypeAlias = Any
Layer: TypeAlias = Any
Loss: TypeAlias = Any
Metric: TypeAlias = Any
Optimizer: TypeAlias = Any
Callback: TypeAlias = Any

Function: TypeAlias = Callable[..., Any]
Builder: TypeAlias = Callable[[Nest], Model]  # From one sample's shapes to a compiled model.
