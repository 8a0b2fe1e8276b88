"""The entry points: the only code that knows Keras' `fit`, custom loops or Estimators."""
