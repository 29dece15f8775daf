"""Baselines, curricula, datums and losses, in NumPy alone."""
