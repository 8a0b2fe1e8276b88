"""Makes TensorFlow give a device plugin the memory options that it gives CUDA's GPUs."""


def patch_context(module):
    original = module.Context.config.fget
    module.Context.config = property(lambda context: for_plugin(original(context)))


def patch_session(module):
    original = module.BaseSession.__init__

    def init(session, target="", graph=None, config=None):
        if config is not None:
            config = for_plugin(type(config).FromString(config.SerializeToString()))
        original(session, target, graph, config)

    module.BaseSession.__init__ = init


def for_plugin(config):
    # These would rewrite the graph for CUDA's kernels, such as convolutions with channels first.
    rewrites = config.graph_options.rewrite_options
    rewrites.layout_optimizer = rewrites.remapping = rewrites.OFF
    options = config.gpu_options
    if hasattr(config, "pluggable_device_options"):
        config.pluggable_device_options.CopyFrom(options)
        indices = filter(None, options.visible_device_list.split(","))
        config.pluggable_device_options.visible_device_list = ",".join(f"GPU:{i}" for i in indices)
    elif limits := [
        mb for gpu in options.experimental.virtual_devices for mb in gpu.memory_limit_mb
    ]:
        # TensorFlow 2.15 has one fraction for all of a plugin's GPUs, so the first GPU's it is.
        first = int(options.visible_device_list.split(",")[0] or 0)
        options.per_process_gpu_memory_fraction = limits[0] * 2**20 / total_memory(first)
        options.experimental.ClearField("virtual_devices")
    return config


def total_memory(ordinal):
    import ctypes

    driver, free, total = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuInit(0)
    driver.cuCtxSetCurrent(ctypes.c_void_p(ordinal + 1))
    driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return total.value


PATCHES = {
    "tensorflow.python.eager.context": patch_context,
    "tensorflow.python.client.session": patch_session,
}
