"""Problems from users' files, folders, hub data sets and Python objects."""

from solorl.tasks.files.load import load_problems
from solorl.tasks.files.options import FileOptions
from solorl.tasks.files.problem_set import ProblemSet
from solorl.tasks.files.sources import is_hub_name

__all__ = ["FileOptions", "ProblemSet", "is_hub_name", "load_problems"]
