"""What was running, going by the frames of a traceback."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from oomguard._diagnosis.log import Log


class Activity(enum.Enum):
    """In order of precedence, for a traceback that shows several."""

    UPDATE = "creating or updating the optimizer's state"
    LOADING = "loading weights"
    BUILD = "creating weights"
    CONVERSION = "turning an array into a tensor"
    CALLBACK = "running a callback"
    INFERENCE = "evaluating or predicting"


# The functions that show each activity, in Keras 2 and 3 and in TF1.
_FUNCTIONS = {
    Activity.UPDATE: (
        "add_slot",
        "_create_slots",
        "create_zeros_slot",
        "add_variable_from_reference",
        "add_optimizer_variables",
        "apply_gradients",
        "apply_grad_to_update_var",
        "_distributed_apply",
        "_update_step",
        "_backend_update_step",
    ),
    Activity.LOADING: ("load_weights", "load_model", "set_weights", "batch_set_value"),
    Activity.BUILD: (
        "add_weight",
        "add_variable",
        "make_variable",
        "_maybe_build",
        "build_wrapper",
        "_initialize_variables",
        "_init_from_args",
    ),
    Activity.CONVERSION: (
        "convert_to_eager_tensor",
        "train_validation_split",
        "from_tensor_slices",
    ),
    Activity.CALLBACK: ("on_epoch_", "on_train_", "on_batch_", "_log_weights"),
    Activity.INFERENCE: ("evaluate", "predict", "test_function", "test_step"),
}
# Keras hides most of its frames. Of an initializer, only the call that draws the numbers is left.
_INITIALIZERS = ("random_uniform", "random_normal", "truncated_normal")
# The text before a function's name: `line 7, in ` from Python, `.py:7 in Layer.` from IPython.
_IN = r"[\d,y>)]in(?:[\w<>]{1,40}\.){0,4}"


@dataclass(frozen=True)
class Frames:
    """A traceback in any of its printed forms. For a log, `text` is the whole log."""

    text: Log

    def activity(self, *, eager: bool) -> Activity | None:
        """Returns what the frames show. `eager` is False if a graph's node failed.

        A graph node's traceback shows where it was defined, not what was running. So a script's own
        `build` function and the quoted source lines count only for eager operations.
        """
        shown = {
            activity
            for activity, names in _FUNCTIONS.items()
            if self.ran(*names) or (eager and self._source_calls(names))
        }
        in_a_layers_build = self.text.match("build", "(?!_)", r"layers[/\\].{0,80}" + _IN)
        if in_a_layers_build or (eager and self._builds_eagerly()):
            shown.add(Activity.BUILD)
        return next((activity for activity in Activity if activity in shown), None)

    def ran(self, *names: str) -> bool:
        """Whether a frame's function has a name that starts with one of `names`."""
        return any(self.text.match(name, after=_IN) for name in names)

    def _builds_eagerly(self) -> bool:
        draws = self.ran(*_INITIALIZERS) or self.text.has("initializers.py", "tensorflow/random.py")
        return (draws and not self.text.has("dropout")) or bool(
            self.text.match("build", "(?!_)", _IN)
        )

    def _source_calls(self, names: Iterable[str]) -> bool:
        # IPython prints the lines around each call too, and marks the call with an arrow.
        arrow = r"->\d+[\w.=,]*" if self.text.match("->", r"\d") else ""
        return any(self.text.match(f".{name}(", after=arrow) for name in names)
