"""Walking TensorFlow graphs, and digests of what a graph and its Python objects compute."""
