"""Runs a causal language model on tokens: sampling, log-probabilities and gradients. It knows no recipe."""
