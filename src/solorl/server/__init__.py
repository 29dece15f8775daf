"""A server of the Tinker API over the local backend's engine."""
