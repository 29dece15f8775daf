"""A vLLM server as the sampler of a local or Ray learner."""
