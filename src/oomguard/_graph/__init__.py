"""Walking, slicing and replaying TensorFlow graphs."""
