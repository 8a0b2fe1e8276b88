"""How much memory a model needs, found without allocating it."""
