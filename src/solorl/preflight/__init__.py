"""Finds in seconds what would otherwise waste an experiment."""
