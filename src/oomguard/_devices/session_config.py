"""Copies the process's device settings into the `ConfigProto` of a TF1 session."""

import tensorflow as tf

from oomguard._compat.tensorflow import context
from oomguard._devices import settings
from oomguard._types import ConfigProto


def session_config(config: ConfigProto | None = None) -> ConfigProto:
    """Returns a copy of a `ConfigProto` with the chosen GPUs, limits, growth and soft placement.

    Call `ensure_configured(config)` first. Whatever `config` sets itself is kept. A proto cannot
    tell False from unset, so growth and soft placement are turned off through `configure`.
    """
    process = context.effective_config()
    merged = tf.compat.v1.ConfigProto()
    merged.CopyFrom(process if config is None else config)
    merged.allow_soft_placement |= context.explicit_soft_placement() is not False
    if config is None or not tf.config.list_physical_devices("GPU"):
        return merged

    count = merged.device_count.get("GPU")
    if count is None and not settings.visible_devices():
        merged.device_count["GPU"] = 0
    if merged.device_count.get("GPU") != 0:
        _merge_gpu_options(merged.gpu_options, process.gpu_options, count)
    return merged


def _merge_gpu_options(
    options: tf.compat.v1.GPUOptions, chosen: tf.compat.v1.GPUOptions, count: int | None
) -> None:
    options.allow_growth |= chosen.allow_growth
    if chosen.experimental.disallow_retry_on_allocation_failure:
        options.experimental.disallow_retry_on_allocation_failure = True

    indices = chosen.visible_device_list.split(",")
    limits = dict(zip(indices, chosen.experimental.virtual_devices, strict=False))
    if not options.visible_device_list:
        options.visible_device_list = ",".join(indices[:count])
    if options.per_process_gpu_memory_fraction or options.experimental.virtual_devices:
        return
    options.per_process_gpu_memory_fraction = chosen.per_process_gpu_memory_fraction
    # TensorFlow wants limits for exactly the GPUs that the session uses, or for none.
    used = [index.strip() for index in options.visible_device_list.split(",")]
    if all(index in limits for index in used) and (count is None or count >= len(used)):
        options.experimental.virtual_devices.extend(limits[index] for index in used)
