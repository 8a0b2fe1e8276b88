"""Running a step by a plan, and undoing an attempt that ran out of memory."""
