"""Problems, prompts and rewards: everything that deals in text."""
