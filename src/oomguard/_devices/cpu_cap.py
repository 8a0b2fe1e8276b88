"""A cap on TensorFlow's CPU allocator, so that it raises before Linux's OOM killer strikes."""

import os
import sys

from oomguard._devices.allocation import take
from oomguard._devices.host import host_memory
from oomguard._sizes import MIB, Size, format_size, parse_size

_USE_BFC = "TF_CPU_ALLOCATOR_USE_BFC"
_LIMIT = "TF_CPU_BFC_MEM_LIMIT_IN_MB"
_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_FIRST_REGION = 2 * MIB

_set_here: int | None = None


def cpu_cap() -> int | None:
    """The cap in bytes that the environment variables set, whether oomguard or the user did."""
    megabytes = os.environ.get(_LIMIT, "").strip()
    enabled = os.environ.get(_USE_BFC, "").lower() in ("1", "true")
    return int(megabytes) * MIB if enabled and megabytes.isdecimal() else None


def import_without_onednn() -> None:
    """oneDNN crashes when an allocation fails, and can be turned off only before the import."""
    if "tensorflow" not in sys.modules:
        os.environ.setdefault(_ONEDNN, "0")
    import tensorflow  # noqa: F401


def cap_cpu(memory_limit: Size, notes: list[str]) -> None:
    """Sets the cap, or adds to `notes` why another one stays in force."""
    global _set_here
    from oomguard._compat.tensorflow import context, first_use

    host = host_memory()
    cap = max(MIB, parse_size(memory_limit, total=host.total) // MIB * MIB)
    current = cpu_cap()
    if context.allocators_exist():
        if cap != current:
            notes.append(
                f"Too late to cap the CPU at {format_size(cap)}: TensorFlow has started. "
                "Restart Python and call configure() first."
            )
        return

    _turn_onednn_off()
    if current not in (None, _set_here, cap):
        notes.append(f"Your {_LIMIT}={os.environ[_LIMIT]} wins over memory_limit.")
    elif os.environ.get(_USE_BFC, "true").lower() not in ("1", "true"):
        notes.append(f"Your {_USE_BFC}={os.environ[_USE_BFC]} wins over memory_limit.")
    else:
        os.environ.update({_USE_BFC: "true", _LIMIT: str(cap // MIB)})
        if _set_here is None:
            first_use.when_eager_starts(_claim_as_one_region)
        _set_here = cap
        if cap > host.available:
            notes.append(
                f"Only {format_size(host.available)} of host memory is available, so the system "
                "may kill this process before it reaches the cap."
            )


def _claim_as_one_region() -> None:
    """Makes the allocator reserve its whole cap at once, as on a GPU. No RAM is touched.

    Otherwise it reserves regions of doubling size. A tensor cannot span regions, so large tensors
    would fail well below the cap.
    """
    import tensorflow as tf

    rest = (cpu_cap() or 0) - _FIRST_REGION
    with tf.init_scope(), tf.device("CPU:0"):
        if rest > _FIRST_REGION and tf.executing_eagerly():
            take(rest)
            tf.config.experimental.reset_memory_stats("CPU:0")


def _turn_onednn_off() -> None:
    from oomguard._compat.tensorflow import context

    own_setting = os.environ.get(_ONEDNN)
    os.environ.setdefault(_ONEDNN, "0")
    if not context.onednn_enabled():
        return
    if own_setting is None:
        del os.environ[_ONEDNN]
        remedy = f"Call configure() before importing TensorFlow or Keras, or set {_ONEDNN}=0."
    else:
        remedy = f"Start Python with {_ONEDNN}=0; it is {own_setting!r} now."
    raise RuntimeError(
        "`memory_limit` cannot cap the CPU while oneDNN is on, because oneDNN crashes the process "
        f"when an allocation fails. {remedy}"
    )
