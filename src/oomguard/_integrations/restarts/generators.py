"""The global random generators of Python and NumPy, from which a script draws between `fit`s."""

import json
import random
from collections.abc import Mapping

import numpy as np

from oomguard._types import Array

_KEY = "generators"


def states() -> dict[str, Array]:
    both = random.getstate(), np.random.get_state(legacy=False)
    return {_KEY: np.array(json.dumps(both, default=np.ndarray.tolist))}


def restore(arrays: Mapping[str, Array]) -> None:
    (version, words, gaussian), numpy_state = json.loads(arrays[_KEY].item())
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(numpy_state)
