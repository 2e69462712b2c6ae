"""Pretrained weights: the checkpoint catalog, loading, and transfer to a network of any size."""
