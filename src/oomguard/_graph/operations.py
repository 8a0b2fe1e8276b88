"""Kinds of operation, by their type's name."""

import re

COLLECTIVES = ("Collective", "Nccl", "HorovodAll", "HorovodBroadcast", "HorovodGrouped")
"""Prefixes of those that wait for other workers."""

RANDOM = re.compile(r"Random(?!Dataset|\w+Grad$)\w+|Multinomial|(Parameterized)?TruncatedNormal")
"""Those that keep their random state in the kernel."""
