"""Finding where a traced step combines samples. Nothing here runs it.

An operation's rule gives its factors: the axes along which it can run on a part of its operands.
`flow` follows the batch axis through those, and `partition` cuts the step into passes, which run on
each micro-batch, and stages, which run once.

A *batch reduction* is any operation whose result depends on several samples. So is one that no rule
covers: it runs once, on the whole batch. That is always right, so a gap in the rules costs memory
and never exactness.
"""
