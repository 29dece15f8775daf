"""The real local learner behind a backend that logs its calls and fails on cue."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import ClassVar

from solorl.backends.local.settings import LocalSettings
from solorl.records import derive_seed, fingerprint
from solorl.store.journal import Journal

SAMPLE_LOG = "SOLORL_TEST_SAMPLE_LOG"


class Script:
    """`before` and `after` map (method, number of the call from 1) to an error to raise or a function to call.

    A training batch is the method `sample`, and a greedy one `evaluate`.
    """

    def __init__(self):
        self.reset()

    def reset(self):
        self.before, self.after, self.calls, self.closed, self.sampled = {}, {}, Counter(), [], []

    def run(self, method, call):
        self.calls[method] += 1
        cue = method, self.calls[method]
        self._act(self.before.get(cue))
        result = call()
        self._act(self.after.get(cue))
        return result

    def _act(self, action):
        if isinstance(action, BaseException):
            raise action
        if action:
            action()


class Scripted:
    def __init__(self, learner, script):
        self.learner, self.script, self.lr = learner, script, learner.blueprint.optimizer.lr

    def __getattr__(self, method):
        return lambda *args, **options: self.script.run(method, lambda: getattr(self.learner, method)(*args, **options))

    def sample(self, requests, decoding):
        if decoding.temperature:
            call = fingerprint([(request.prompt_ids, request.seed) for request in requests])
            marks = [f"{self.lr}:{mark}" for mark in (call, *(request.seed for request in requests))]
            self.script.sampled += marks
            if SAMPLE_LOG in os.environ:
                with Path(os.environ[SAMPLE_LOG]).open("a") as log:
                    log.write(" ".join(marks) + "\n")
        method = "sample" if decoding.temperature else "evaluate"
        return self.script.run(method, lambda: self.learner.sample(requests, decoding))

    def close(self, status):
        self.script.closed.append(status)
        self.script.run("close", lambda: None)


class Faulty(LocalSettings):
    script: ClassVar[Script] = Script()

    def open(self, blueprint):
        return Scripted(self.script.run("open", lambda: LocalSettings.open(self, blueprint)), self.script)


class Remote(Faulty):
    remote: ClassVar[bool] = True


class SideBySide(Faulty):
    def side_by_side(self, runs):
        return 2


def journalled(folder):
    """The marks that sampling any journalled rollout under `folder` would log. Arms are told apart by their rates."""
    marks = set()
    for manifest in Path(folder).rglob("manifest.json"):
        recipe, journal, step = json.loads(manifest.read_text())["recipe"], Journal(manifest.parent), 1
        found = []
        while batch := journal.prepared(step):
            found += [derive_seed(recipe["seed"], step, r.problem_id, 0) for r in (*batch.rollouts, *batch.discarded)]
            step += 1
        found += [call["requests"] for call in journal.sampling(step).calls]
        marks |= {f"{recipe['optimizer']['lr']}:{mark}" for mark in found}
    return marks
