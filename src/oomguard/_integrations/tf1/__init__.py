"""Estimators and sessions, and all the graph rewriting that they need."""
