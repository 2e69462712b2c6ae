"""Classification tasks: each owns its loss, activation, decision rule and metrics.

The package imports TensorFlow only inside functions, since `predict` starts without it.
"""
