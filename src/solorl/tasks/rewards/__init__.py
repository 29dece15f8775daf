"""Reward terms, built in or the user's own, and their weighted sum."""

from solorl.tasks.rewards.options import RewardOptions
from solorl.tasks.rewards.scoring import Rewards

__all__ = ["RewardOptions", "Rewards"]
