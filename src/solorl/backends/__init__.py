"""Where models run. Backends see tokens and per-token numbers, never text or rewards."""
