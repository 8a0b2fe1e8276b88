"""The random generators that a script draws from, made to repeat themselves after a restart.

Nothing is imported here before the script imports it.
"""

import json
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

from oomguard._integrations.on_import import on_import

# TensorFlow keeps a kernel for each seed that it has seen, so only the first draws get one.
_MOST_TENSORFLOW_SEEDS = 1000
_IN_FIT = threading.Event()


def seed_python_and_numpy(seed: int) -> None:
    """Derives from `seed` what they would take from the system. The script's own seeds prevail."""

    def seed_numpy(module: ModuleType) -> None:
        bits, system = _source(f"{seed} new"), random.SystemRandom()
        # NumPy seeds each unseeded new generator with this function.
        module.bit_generator.randbits = lambda count: bits(count) or system.getrandbits(count)
        module.seed(random.Random(f"{seed} global").getrandbits(32))

    random.seed(seed)
    on_import("numpy.random", seed_numpy)


def seed_tensorflow(seed: int) -> None:
    """Does the same for eager operations, without the other effects of a global seed."""
    from oomguard._compat.tensorflow.seeds import seed_eager_operations

    seed_eager_operations(_source(f"{seed} tensorflow"), _MOST_TENSORFLOW_SEEDS)


def _source(seed: str) -> Callable[[int], int | None]:
    """Returns a function that draws so many bits, or None where the order of draws is not fixed."""
    process, stream = os.getpid(), random.Random(seed)

    def bits(count: int) -> int | None:
        is_main = os.getpid() == process and threading.current_thread() is threading.main_thread()
        return stream.getrandbits(count) if is_main and not _IN_FIT.is_set() else None

    return bits


@contextmanager
def fresh_entropy() -> Iterator[None]:
    """Leaves new generators unseeded in the block, which a restarted script may skip."""
    _IN_FIT.set()
    try:
        yield
    finally:
        _IN_FIT.clear()


def states() -> str:
    """Returns the states of the global generators, as JSON."""
    import numpy as np

    from oomguard._compat.tensorflow.seeds import seed_generator

    seeds = seed_generator()
    found = random.getstate(), np.random.get_state(legacy=False), seeds and seeds.getstate()
    return json.dumps(found, default=np.ndarray.tolist)


def restore(saved: str) -> None:
    import numpy as np

    from oomguard._compat.tensorflow.seeds import seed_generator

    python, numpy, *tensorflow = json.loads(saved)  # Format 1 has none for TensorFlow.
    np.random.set_state(numpy)
    for generator, state in zip((random, seed_generator()), (python, *tensorflow), strict=False):
        if generator and state:
            version, words, gaussian = state
            generator.setstate((version, tuple(words), gaussian))
