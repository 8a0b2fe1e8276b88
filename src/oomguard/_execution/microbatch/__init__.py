"""Running a batch as micro-batches, with gradient accumulation."""
