"""Thin adapters: the only code that knows Keras' `fit`, Estimators, sessions or custom loops."""
