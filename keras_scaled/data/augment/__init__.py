"""Data augmentation of whole batches."""
