"""The arithmetic of the tuned path, by torch and in C."""
