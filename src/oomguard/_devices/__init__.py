"""Looking at GPUs and host memory, choosing cards, and applying the choice."""
