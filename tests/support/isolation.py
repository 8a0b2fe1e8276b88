"""Running part of a test in a fresh interpreter, for whatever TensorFlow decides once a process."""

import inspect
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHONPATH = os.pathsep.join(map(str, [ROOT, Path(__file__).with_name("startup")]))
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "1", "OPENBLAS_NUM_THREADS": "1"}

# As the test run was started, before conftest.py capped this process. Workers of pytest-xdist
# inherit the cap, so the original travels to them in a variable.
_ORIGINAL = "OOMGUARD_TESTS_ORIGINAL_ENVIRONMENT"
_OVERRIDDEN = (
    "CUDA_VISIBLE_DEVICES",
    "TF_CPU_ALLOCATOR_USE_BFC",
    "TF_CPU_BFC_MEM_LIMIT_IN_MB",
    "TF_ENABLE_ONEDNN_OPTS",
)
os.environ.setdefault(
    _ORIGINAL, "\n".join(f"{name}={os.environ[name]}" for name in _OVERRIDDEN if name in os.environ)
)


def environment(**extra):
    """The variables for a child process: no cap, unless `extra` sets one."""
    inherited = {name: value for name, value in os.environ.items() if name not in _OVERRIDDEN}
    original = dict(line.split("=", 1) for line in os.environ[_ORIGINAL].splitlines())
    return {**inherited, **original, "PYTHONPATH": PYTHONPATH, **extra}


def python(*arguments, env=None, timeout=600, **options):
    """Runs `python *arguments`, and returns the finished process with its output as text."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**(env or {})),
        timeout=timeout,
        capture_output=True,
        text=True,
        **options,
    )


def isolated(function, *arguments, env=None, timeout=600):
    """Returns `function(*arguments)`, called in a fresh interpreter.

    The function's whole module is imported there first, so one that must run before TensorFlow
    is imported belongs in a module that does not import it at the top.
    """
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "call.pickle")
        exchange.write_bytes(pickle.dumps(arguments))
        target = (inspect.getfile(function), function.__name__, exchange)
        child = python("-m", __name__, *target, env=env, timeout=timeout)
        assert child.returncode == 0, f"exit {child.returncode}\n{child.stderr[-6000:]}"
        return pickle.loads(exchange.read_bytes())


if __name__ == "__main__":
    file, name, exchange = sys.argv[1:]
    result = runpy.run_path(file)[name](*pickle.loads(Path(exchange).read_bytes()))
    Path(exchange).write_bytes(pickle.dumps(result))
