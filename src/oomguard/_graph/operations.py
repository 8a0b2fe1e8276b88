"""Kinds of operation, by their type's name."""

import re

COLLECTIVES = ("Collective", "Nccl", "HorovodAll", "HorovodBroadcast", "HorovodGrouped")
"""Prefixes of the operations that wait for other workers."""

RANDOM = re.compile(r"Random(?!Dataset|\w+Grad$)\w+|Multinomial|(Parameterized)?TruncatedNormal")
"""The random operations that keep their state in the kernel."""
