"""One run: its recipe, journal, step loop and evaluation."""
