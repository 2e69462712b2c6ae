"""Build Keras models from specs, and inspect and patch them."""
