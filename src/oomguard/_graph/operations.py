"""Kinds of operation, by their type's name."""

import re

RANDOM = re.compile(
    r"Random(?!Dataset|Index|\w+Grad$)\w+|Multinomial|(Parameterized)?TruncatedNormal"
    r"|\w+CandidateSampler|Fractional\w+Pool|SampleDistortedBoundingBox(V2)?"
)
"""The random operations that keep their state in the kernel."""
