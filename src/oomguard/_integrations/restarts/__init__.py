"""The child's half of `oomguard run --restarts`: backing up each `fit`, and resuming it."""
