"""`oomguard.fit`, `evaluate`, `predict` and the `OOMGuard` callback."""
