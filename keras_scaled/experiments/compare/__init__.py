"""`compare`: train named variants of a recipe with several seeds."""
