"""What can be said of a TF1 graph and its device before a session allocates anything."""

import logging
from typing import Any

import tensorflow as tf

from oomguard._devices.memory import training_device
from oomguard._diagnosis.explain import diagnose
from oomguard._footprint.graph import size_graph_variables
from oomguard._recovery.final import facts_of
from oomguard._recovery.graph_walk import VARIABLES
from oomguard._report import Report, record


class GraphVariables:
    """The bytes of a graph's variables.

    Attributes:
        elsewhere: The part that is pinned to another device, as large embeddings often are.
        on_device: The rest, which initialising them allocates on `device`.
    """

    def __init__(self, graph: tf.Graph, device: str) -> None:
        self.sizes = size_graph_variables(graph)
        self.elsewhere = sum(
            (tf.TensorShape(op.get_attr("shape")).num_elements() or 0) * op.get_attr("dtype").size
            for op in graph.get_operations()
            if op.type in VARIABLES and _is_elsewhere(op, device)
        )
        self.on_device = self.sizes.parameters + self.sizes.optimizer_slots - self.elsewhere

    @property
    def facts(self) -> dict[str, Any]:
        """Fields of `LiveFacts`."""
        return facts_of(self.sizes, None)


def device_of(config: Any) -> str:
    """Where a session with this `ConfigProto` puts what asks for no device."""
    return "CPU:0" if config.device_count.get("GPU") == 0 else training_device()


def report_misplacement(error: BaseException, report: Report, step: int = 0) -> bool:
    """Returns whether `error` is about placement, and if so says what is mismatched."""
    if not isinstance(error, tf.errors.OpError):
        return False
    diagnosis = diagnose(error)
    if diagnosis.cause == "placement":
        record(report, "stop", f"not retrying. {diagnosis}", step=step, level=logging.ERROR)
    return diagnosis.cause == "placement"


def _is_elsewhere(op: tf.Operation, device: str) -> bool:
    asked = tf.DeviceSpec.from_string(op.device)
    if asked.job not in (None, "localhost"):
        return True
    # With no GPU, soft placement brings everything to the CPU.
    name = f"{asked.device_type}:{asked.device_index or 0}"
    return "GPU" in device and asked.device_type is not None and name != device
