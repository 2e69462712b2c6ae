"""Train, validation and test splits that keep related images together."""
