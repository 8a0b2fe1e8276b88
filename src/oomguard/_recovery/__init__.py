"""Which remedy comes next, and the machinery that applies it to a step."""
