"""Finding where a traced step combines samples (where they "meet"). Nothing here runs it.

`rules` says along which axes each operation can run on a part of its operands. `flow` follows the
batch axis through those rules, and `partition` cuts the step into passes, which run on each
micro-batch, and stages, which run once. What no rule covers runs once, on the whole batch. That is
always right, so a gap in the rules costs memory and never exactness.
"""
