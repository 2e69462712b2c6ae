"""Infer which columns hold the files, labels, splits and groups."""
