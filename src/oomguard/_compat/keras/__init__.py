"""Every difference between Keras 2 and Keras 3, and every use of their private parts."""
