"""`serve`: a run behind the REST protocol of TensorFlow Serving."""
