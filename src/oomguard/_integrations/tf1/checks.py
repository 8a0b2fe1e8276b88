"""What can be said of a TF1 graph and its device before a session allocates anything."""

import tensorflow as tf

from oomguard._compat.tensorflow import context
from oomguard._devices.configure import advise_if_unconfigured, ensure_configured
from oomguard._devices.memory import training_device
from oomguard._diagnosis.explain import diagnose
from oomguard._diagnosis.facts import Facts
from oomguard._execution.stop import facts_of
from oomguard._footprint.graph import size_graph_variables
from oomguard._graph.walk import VARIABLES, consumers
from oomguard._report import Reporter
from oomguard._types import ConfigProto


class GraphVariables:
    """The bytes of a graph's variables.

    Attributes:
        elsewhere: The part that is pinned to another device, as large embeddings often are.
        on_device: The rest, which initialising them allocates on `device`.
        constants: The initial values of slots. The session that initialises them keeps a copy.
    """

    def __init__(self, graph: tf.Graph, device: str) -> None:
        self.sizes = size_graph_variables(graph)
        variables = {op for op in graph.get_operations() if op.type in VARIABLES}
        here = {op for op in variables if not _is_elsewhere(op, device)}
        self.elsewhere = sum(map(_bytes_in, variables - here))
        # TensorFlow merges equal constants, such as those of Adam's two slots.
        folded = {str(op.get_attr("shape")): _bytes_in(op) for op in here if _is_filled_slot(op)}
        self.constants = sum(folded.values())
        self.on_device = self.sizes.parameters + self.sizes.optimizer_slots - self.elsewhere

    def facts(self) -> Facts:
        facts = facts_of(self.sizes)
        if self.elsewhere:  # such as a replica on each GPU
            for part in ("parameters", "optimizer_slots", "gradients"):
                facts[part] = facts[part] * self.on_device // (self.on_device + self.elsewhere)
        return facts


def configure_for(config: ConfigProto, reporter: Reporter) -> None:
    """Configures the process for a session with this `ConfigProto`, or says that it is too late."""
    ensure_configured(config)
    if advice := advise_if_unconfigured():
        reporter.event("not-configured", advice=advice)
    asked = config.gpu_options.per_process_gpu_memory_fraction if config else 0
    in_force = context.base_gpu_options().per_process_gpu_memory_fraction
    if asked and asked != in_force and "GPU" in device_of(config) and context.allocators_exist():
        reporter.event("late-memory-fraction", fraction=asked)


def device_of(config: ConfigProto) -> str:
    """Where a session with this `ConfigProto` puts what asks for no device."""
    return "CPU:0" if config.device_count.get("GPU") == 0 else training_device()


def folds_constants(config: ConfigProto) -> bool:
    rewrites = config.graph_options.rewrite_options
    return not rewrites.disable_meta_optimizer and rewrites.constant_folding != rewrites.OFF


def report_misplacement(error: BaseException, reporter: Reporter) -> bool:
    """Returns whether `error` is about placement, and if so says what is mismatched."""
    if not isinstance(error, tf.errors.OpError):
        return False
    diagnosis = diagnose(error)
    if diagnosis.cause == "placement":
        reporter.event("misplaced", diagnosis=diagnosis)
    return diagnosis.cause == "placement"


def _bytes_in(variable: tf.Operation) -> int:
    count = tf.TensorShape(variable.get_attr("shape")).num_elements() or 0
    return count * variable.get_attr("dtype").size


def _is_filled_slot(variable: tf.Operation) -> bool:
    uses = consumers(variable)
    values = [op.inputs[1].op for op in uses if op.type in ("Assign", "AssignVariableOp")]
    is_slot = any("Apply" in op.type and op.inputs[0].op is not variable for op in uses)
    return is_slot and any(value.type in ("Const", "Fill") for value in values)


def _is_elsewhere(op: tf.Operation, device: str) -> bool:
    asked = tf.DeviceSpec.from_string(op.device)
    if asked.job not in (None, "localhost"):
        return True
    # With no GPU, soft placement brings everything to the CPU.
    name = f"{asked.device_type}:{asked.device_index or 0}"
    return "GPU" in device and asked.device_type is not None and name != device
