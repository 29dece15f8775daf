"""Tools and environments: what answers the model in an episode of several turns."""
