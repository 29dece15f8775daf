import random
import re

import solorl


class Guess(solorl.Environment):
    """Higher or lower. The recipe's max_turns is the number of guesses."""

    def reset(self, problem, seed):
        self.secret = random.Random(seed).randint(1, 7)
        return [{"role": "user", "content": "Guess my number, from 1 to 7."}]

    def step(self, message):
        digit = re.search(r"[0-9]", message["content"])
        if not digit:
            return solorl.Step([{"role": "user", "content": "Reply with one digit."}])
        guess = int(digit[0])
        if guess == self.secret:
            return solorl.Step(reward=1.0, done=True)
        hint = "Higher." if self.secret > guess else "Lower."
        return solorl.Step([{"role": "user", "content": hint}])
