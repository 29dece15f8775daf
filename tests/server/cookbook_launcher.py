"""Runs tinker-cookbook's `math_rl` recipe unchanged, but for the price list that it would download."""

import runpy
import sys


def stay_on_loopback(event, arguments):
    address = arguments[1] if event == "socket.connect" else arguments
    if event in ("socket.connect", "socket.getaddrinfo") and isinstance(address, tuple) and address[0] != "127.0.0.1":
        raise SystemExit(f"The cookbook tried to reach {address[0]}.")


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    from tinker_cookbook.utils import cost_estimation

    assert callable(cost_estimation._download_pricing)
    cost_estimation._download_pricing = lambda url, timeout: []
    runpy.run_module("tinker_cookbook.recipes.math_rl.train", run_name="__main__")
