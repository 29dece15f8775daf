"""Times `solorl compare demo` in one process, and through the Tinker SDK against `solorl serve` on 127.0.0.1.

    python benchmarks/tinker_overhead.py [KEY=VALUE ...]

The overrides go to both sides. Each time is that of the whole command, from its start to its verdict.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from solorl.errors import InputError
from solorl.recipes.loading import load_recipe

SOLORL = [sys.executable, "-m", "solorl"]


@contextmanager
def serving(model: str, state: Path) -> Iterator[str]:
    command = [*SOLORL, "serve", "--model", model, "--port", "0", "--state", str(state)]
    environment = {name: value for name, value in os.environ.items() if name != "SOLORL_API_KEY"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())
            if not address:
                sys.exit("The server did not start.")
            yield address[0]
        finally:
            server.terminate()


def timed_compare(out: Path, overrides: list[str]) -> float:
    command, started = [*SOLORL, "compare", "demo", "--out", str(out), *overrides], time.perf_counter()
    environment = os.environ | {"TINKER_API_KEY": "tml-dummy", "TINKER_TELEMETRY": "0"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started


def show(name: str, seconds: float, out: Path) -> None:
    print(f"{name}: {seconds:.1f} s")
    for path in sorted(out.glob("*/seed-*/summary.json")):
        summary = json.loads(path.read_text())
        print(f"  {path.parent.relative_to(out)}: {summary['accuracy_before']:.1%} -> {summary['accuracy']:.1%}")
    for row in json.loads((out / "verdict.json").read_text())["comparisons"]:
        print(f"  {row['treatment']} against {row['control']}: {row['verdict']}", flush=True)


def main(overrides: list[str]) -> None:
    try:
        model = load_recipe("demo", overrides).model.name
    except InputError as error:
        sys.exit(f"{error}\n\n{__doc__}")
    with tempfile.TemporaryDirectory(prefix="solorl-overhead-") as name:
        scratch = Path(name)
        local = timed_compare(scratch / "local", overrides)
        show("local", local, scratch / "local")
        started = time.perf_counter()
        with serving(model, scratch / "state") as url:
            start = time.perf_counter() - started
            served = timed_compare(scratch / "served", [*overrides, "backend.type=tinker", f"backend.base_url={url}"])
        show("served", served, scratch / "served")
    print(f"ratio: {served / local:.2f}, or {(served + start) / local:.2f} with the server's start of {start:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
