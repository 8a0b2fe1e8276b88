"""Checking oomguard's promises on the user's own machine, with real out-of-memory errors."""
