"""Every test of `tests/gpu`, with this folder's fixtures."""

from tests.gpu.test_configuring import *  # noqa: F403
from tests.gpu.test_nvml import *  # noqa: F403
from tests.gpu.test_training import *  # noqa: F403
