"""What the tensor that failed was for, going by its operation, the traceback and its shape."""

import enum
import re

from oomguard._diagnosis.clues import Clues
from oomguard._diagnosis.log import Log
from oomguard._diagnosis.symptoms import COPY


class Role(enum.Enum):
    WEIGHT = "a weight"
    SLOT = "the optimizer's state"
    WEIGHT_SHAPED = "shaped like a weight, not like a batch"
    ARRAY = "an array being copied to the device whole"
    DATA_SHAPED = "shaped like a whole data set"
    PREDICTIONS = "the outputs of all batches being joined"
    ACTIVATION = "an activation, which grows with the batch"
    UNKNOWN = "of unknown use"


_OPTIMIZER = r"(?:Adam|AdamW|Adamax|Nadam|Adagrad|Adadelta|Momentum|RMSProp|Ftrl|SGD|LAMB)(?:_\d+)?"
_SLOT = re.compile(
    rf"{_OPTIMIZER}/(?:Initializer|Assign|zeros|update|Variable)|/{_OPTIMIZER}$|/adam_[mv]\b"
    r"|Apply(?:Adam|Ada|Momentum|KerasMomentum|RMSProp|Ftrl)",
    re.IGNORECASE,
)
_WEIGHT = re.compile(
    r"Initializer|Assign|Restore|random_?(?:uniform|normal)|truncated_?normal|RandomStandardNormal",
    re.IGNORECASE,
)
_OWNER = re.compile(
    rf"(?!training)(.+?)/(?:kernel|weights?|bias(?:es)?|embeddings|Initializer|random_|{_OPTIMIZER})"
)
_LAYER_OPERATION = re.compile(
    r"conv|pool|norm|relu|softmax|entropy|logits|attention|dropout|tensordot|einsum|lstm|gru|rnn"
    r"|BiasAdd|resize",
    re.IGNORECASE,
)
_SLOT_FRAMES = (
    "add_slot",
    "_create_slots",
    "create_zeros_slot",
    "add_variable_from_reference",
    "add_optimizer_variables",
    "_update_step_xla",
)
_WEIGHT_FRAMES = (
    "add_weight",
    "load_weights",
    "set_weights",
    "batch_set_value",
    "_initialize_variables",
    "_init_from_args",
)
_ARRAY_FRAMES = ("convert_to_eager_tensor", "train_validation_split", "from_tensor_slices")
_MANY_ROWS = 10_000


def role_of(clues: Clues, frames: Log) -> Role:
    """`frames` holds the traceback: for a log, the log itself."""
    operation, shape = clues.operation, clues.shape or []

    def called(names: tuple[str, ...]) -> bool:
        return frames.has(*(f"in {name}" for name in names), *(f".{name}(" for name in names))

    # Keras 3 hides its own frames. An eager `Fill` under Keras most likely creates a slot.
    zeros_in_keras = operation == "Fill" and frames.has("in error_handler", "in call_with_layout")
    if _SLOT.search(operation) or called(_SLOT_FRAMES):
        return Role.SLOT
    if (_WEIGHT.search(operation) and "dropout" not in operation.lower()) or called(_WEIGHT_FRAMES):
        return Role.WEIGHT
    if clues.log.has("Arguments received by"):
        return Role.ACTIVATION
    if zeros_in_keras:
        return Role.WEIGHT_SHAPED
    if operation == "_EagerConst" or clues.log.has("run _EagerConst") or called(_ARRAY_FRAMES):
        return Role.ARRAY
    if "Concat" in operation and "/" not in operation and frames.has("predict"):
        return Role.PREDICTIONS
    in_a_layer = bool(_LAYER_OPERATION.search(operation))
    if len(shape) == 4 and shape[0] == shape[1] <= 7 and min(shape[2:]) >= 32 and shape[0] % 2:
        return Role.WEIGHT_SHAPED  # a convolution's kernel
    if shape and shape[0] >= _MANY_ROWS and not in_a_layer:
        if len(shape) == 2:
            return Role.WEIGHT_SHAPED
        if len(shape) > 2 and shape[-1] <= 4 and "/" not in operation:
            return Role.DATA_SHAPED
    if (len(shape) >= 2 and operation != "Fill") or (in_a_layer and not clues.log.has(COPY)):
        return Role.ACTIVATION
    return Role.UNKNOWN


def layer_of(clues: Clues) -> str | None:
    """Returns the layer whose weight or slot failed."""
    match = _OWNER.match(clues.operation)
    return match[1] if match else None
