"""All that knows what a run's or an experiment's folder holds."""
