"""Upgrade what earlier releases stored into current values, where it is read.

No other code compares format numbers. `metadata` upgrades a model's metadata, `run` and
`experiment` upgrade their directories, and `source` restores the examples and the split that
they began with. Each `formatN` module holds behavior that format N was the last to use.
"""
