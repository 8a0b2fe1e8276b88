"""Operations whose results come from elsewhere: constants, generators and Python."""

from oomguard._ops.factors import from_a_shape
from oomguard._ops.rule import Lengths, OpRule, each, instant

_PASSES_PER_RANDOM_NUMBER = 6

DRAW = OpRule(
    lengths=Lengths.POLYNOMIAL,
    cost=lambda kernel: sum(kernel.sizes) * _PASSES_PER_RANDOM_NUMBER,
    factors=from_a_shape,
    draws=True,
)

RULES = {
    **each("EagerPyFunc PyFunc PyFuncStateless", OpRule(is_guessed=True)),
    **each(
        """
        RandomStandardNormal RandomUniform StatelessRandomNormal StatelessRandomNormalV2
        StatelessRandomUniform StatelessRandomUniformInt StatelessRandomUniformIntV2
        StatelessRandomUniformV2 StatelessTruncatedNormal StatelessTruncatedNormalV2 TruncatedNormal
    """,
        DRAW,
    ),
    "Const": OpRule(reads_values=False, cost=instant),
    "NoOp": OpRule(cost=instant),
}
