"""One `OpRule` for each kind of operation, in a module for each family. No TensorFlow."""
