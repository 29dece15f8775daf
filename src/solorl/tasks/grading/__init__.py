"""Decides whether a completion's final answer equals a reference. `docs/rewards.md` gives the rules."""

from solorl.tasks.grading.grader import Judgement, grade, judge
from solorl.tasks.grading.references import reference_answer

__all__ = ["Judgement", "grade", "judge", "reference_answer"]
