"""Train a recipe. `train.py` runs the stages in order, and the other modules implement them."""
