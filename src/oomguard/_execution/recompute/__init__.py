"""Running a traced step in stages, recomputing activations instead of keeping them."""
