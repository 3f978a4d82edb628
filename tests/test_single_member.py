"""The Bregman information of a single member."""

import numpy as np
from executors import compute_bi, parametrize_executor


@parametrize_executor
def test_bregman_information_of_one_member_is_zero(executor, rng):
    logits = rng.normal(size=(1, 50, 4)).astype(np.float32)
    logits[0, 0, 0] = -np.inf
    np.testing.assert_array_equal(compute_bi(executor, logits), 0)
