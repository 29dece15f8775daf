"""The kernels' threads finish every job, whoever calls and however many there are."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from solorl.engine.kernels.native.library import library
from solorl.engine.kernels.native.panels import Factor


def multiply(threads, seed):
    """Of whole numbers, so that NumPy's product is exactly the same. It is large enough to be shared."""
    random = np.random.default_rng(seed)
    left, right = (random.integers(-9, 9, shape).astype(np.float32) for shape in [(40, 30), (30, 300)])
    out = np.full((40, 300), np.nan, np.float32)
    factor = Factor.in_rows(torch.from_numpy(right))
    library().multiply(threads, 40, left.ctypes.data, 30, 1, ctypes.byref(factor), out.ctypes.data, 0)
    return np.array_equal(out, np.einsum("ik,kj->ij", left, right))


def test_callers_at_once_with_more_threads_than_cores_each_get_their_own_result():
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda seed: multiply(1 + seed % 7, seed), range(1500)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_multiplies_without_its_parents_threads():
    assert multiply(4, 0)
    if not (child := os.fork()):
        os._exit(0 if all(multiply(4, seed) for seed in range(50)) else 1)
    assert os.waitpid(child, 0)[1] == 0
