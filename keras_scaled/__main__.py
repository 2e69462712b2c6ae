"""`python -m keras_scaled` is the keras-scaled command."""

from keras_scaled.cli.main import run

run()
