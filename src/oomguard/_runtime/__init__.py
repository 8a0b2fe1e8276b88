"""Between TensorFlow and the IR: reading a trace, emitting a program, and running one."""
