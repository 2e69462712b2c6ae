"""Compile a network and its input shapes to an instruction table, without TensorFlow."""
