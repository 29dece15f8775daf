"""A learner of which each worker holds a part, by torch's FSDP2."""
