def select_stored_keys(actual, stored):
    """Return `actual` without the keys that later releases have added to the `stored` result."""
    if not isinstance(stored, dict):
        return actual
    return {key: select_stored_keys(actual[key], value) for key, value in stored.items()}
