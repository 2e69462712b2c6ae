"""The compiled CPU backend. Only `models.patching` imports it, and it tolerates an ImportError."""
