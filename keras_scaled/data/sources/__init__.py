"""Readers of labeled image sources. `dispatch` selects the module for each source type."""
