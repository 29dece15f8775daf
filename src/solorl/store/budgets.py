"""The units of a budget. Reports read this too, so it imports nothing."""

SPENT = {"rollouts": "rollouts", "tokens": "computed_tokens", "seconds": "seconds"}
"""For each unit, the key that counts it in `metrics.jsonl` and `summary.json`."""
