"""Checking that this TensorFlow and this Keras have the private names that `_compat` relies on.

It imports nothing private at the top, so that it works on any version, and it starts no device.
"""

import inspect
import sys
from functools import cache
from importlib import import_module
from types import CodeType, ModuleType

# By module: its names, and after a dot, a class's methods and its instances' attributes.
Interfaces = dict[str, str]

TENSORFLOW: Interfaces = {
    "compiler.xla.service.hlo_pb2": "HloProto",
    "python.client.device_lib": "list_local_devices",
    "python.client.session": "BaseSession _python_session_create_counter",
    "python.data.ops.dataset_ops": (
        "DatasetV2._as_serialized_graph DatasetV2._functions DatasetV2._inputs "
        "DatasetV2._variant_tensor UnaryDataset._input_dataset"
    ),
    "python.data.ops.structured_function": "StructuredFunctionWrapper",
    "python.distribute.collective_all_reduce_strategy": (
        "CollectiveAllReduceExtended._host_cross_device_ops"
    ),
    "python.distribute.cross_device_ops": (
        "CrossDeviceOps._gather CrossDeviceOps._num_between_graph_workers"
    ),
    "python.distribute.distribute_lib": "_get_default_strategy",
    "python.distribute.distribute_utils": "regroup",
    "python.distribute.mirrored_strategy": (
        "MirroredExtended._get_cross_device_ops MirroredExtended._get_replica_id_in_sync_group "
        "MirroredExtended._use_merge_call"
    ),
    "python.distribute.values": "DistributedVariable._distributed_container PerReplica",
    "python.eager.context": (
        "FunctionCallOptions Context._config Context._context_handle Context._physical_devices "
        "Context._initialize_physical_devices Context._soft_device_placement "
        "Context._virtual_device_map Context.ensure_initialized Context._seed Context._rng"
    ),
    "python.eager.lift_to_graph": "lift_to_graph UnliftableError",
    "python.eager.polymorphic_function.concrete_function": (
        "ConcreteFunction._attrs ConcreteFunction._call_flat"
    ),
    "python.eager.polymorphic_function.polymorphic_function": (
        "Function._clone Function._descriptor_cache Function._jit_compile"
    ),
    "python.eager.record": "could_possibly_record",
    "python.framework.auto_control_deps_utils": (
        "get_read_only_resource_input_indices_graph get_read_write_resource_inputs"
    ),
    "python.framework.func_graph": "FuncGraph._create_op_internal",
    "python.framework.function_def_to_graph": "function_def_to_graph",
    "python.framework.op_def_registry": "get",
    "python.framework.ops": (
        "_default_graph_stack gradient_registry EagerTensor._numpy Graph._add_function_recursive "
        "Graph._functions Graph._get_control_flow_context Graph._get_function "
        "Graph._variable_creator_scope Graph._variable_creator_stack "
        "Operation._add_control_input Operation._add_control_inputs "
        "Operation._control_flow_context Operation._set_device"
    ),
    "python.framework.random_seed": "get_seed",
    "python.framework.registry": "Registry._registry",
    "python.framework.tensor_shape": "TensorShape._dims",
    "python.ops.gen_array_ops": "fill",
    "python.ops.gen_math_ops": "mean",
    "python.ops.gen_nn_ops": "fused_batch_norm_v3",
    "python.ops.gen_random_ops": "random_standard_normal random_uniform truncated_normal",
    "python.ops.gradients_util": "_GradientsHelper",
    "python.ops.handle_data_util": "copy_handle_data get_resource_handle_data",
    "python.ops.io_ops": "",
    "python.ops.resource_variable_ops": (
        "default_variable_creator_v2 BaseResourceVariable ResourceVariable._handle "
        "UninitializedVariable"
    ),
    "python.ops.script_ops": "_py_funcs EagerFunc._func FuncRegistry._funcs",
    "python.ops.stateful_random_ops": "global_generator",
    "python.pywrap_tfe": "TFE_GetMemoryInfo",
    "python.trackable.base": (
        "Trackable._handle_deferred_dependencies Trackable._preload_simple_restoration"
    ),
    "python.util._pywrap_util_port": "IsMklEnabled",
}
KERAS3: Interfaces = {
    "models": "Model._compile_loss Model._flatten_layers",
    "optimizers": "Optimizer._trainable_variables",
    "src.backend": "name_scope Variable._value",
    "src.backend.tensorflow.trainer": "potentially_ragged_concat",
    "src.trainers.data_adapters": "ArrayDataAdapter.get_tf_dataset",
}
KERAS2: Interfaces = {
    "src.engine.data_adapter": "get_data_handler single_batch_iterator TensorLikeDataAdapter",
    "src.engine.training": (
        "potentially_ragged_concat reduce_per_replica Model._flatten_layers Model._predict_counter "
        "Model._steps_per_execution Model._test_counter Model._train_counter "
        "_TestFunction._function"
    ),
}


def why_unsupported() -> str | None:
    """Names a private interface that is missing from TensorFlow, or from an imported Keras."""
    if reason := why_tensorflow_differs():
        return reason
    return next(filter(None, map(_why_keras_differs, imported_kerases())), None)


def imported_kerases() -> list[ModuleType]:
    # Importing one Keras can import the other, while the first has no names yet.
    loaded = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return [it for it in loaded if it and hasattr(it, "__version__")]


@cache
def why_tensorflow_differs() -> str | None:
    return _difference(import_module("tensorflow"), TENSORFLOW)


@cache
def _why_keras_differs(keras: ModuleType) -> str | None:
    if keras.backend.backend() != "tensorflow":
        return None
    return _difference(keras, KERAS3 if hasattr(keras, "ops") else KERAS2)


def _difference(package: ModuleType, interfaces: Interfaces) -> str | None:
    for path, names in interfaces.items():
        home = f"{package.__name__}.{path}"
        try:
            module = import_module(home)
            missing = [f"{home}.{name}" for name in names.split() if not _has(module, name)]
        except ImportError:
            missing = [home]
        if missing:
            version = getattr(package, "__version__", "")
            return f"{package.__name__} {version} has no `{missing[0]}`, which oomguard needs"
    return None


def _has(module: ModuleType, dotted: str) -> bool:
    name, _, attribute = dotted.partition(".")
    if not (attribute and hasattr(module, name)):
        return hasattr(module, name)
    owner = getattr(module, name)
    return hasattr(owner, attribute) or any(attribute in it.co_names for it in _code_of(owner))


def _code_of(owner: type) -> list[CodeType]:
    """An instance's attribute shows only in the methods that use it."""
    members = (member for ancestor in owner.__mro__ for member in vars(ancestor).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return [function.__code__ for function in functions if hasattr(function, "__code__")]
