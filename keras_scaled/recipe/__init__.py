"""Training recipes: the schema, TOML loading, overrides and run identity."""
