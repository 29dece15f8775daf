"""Arms and seeds at equal budget, the checks before them, and the verdict after."""
