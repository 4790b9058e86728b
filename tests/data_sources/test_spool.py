"""A spool gives the rows that were asked for, however many threads read it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kerf.data_sources.spool import Spool


@pytest.mark.parametrize("kind", [int, bytes])
def test_threads_that_read_at_once_get_their_own_rows(kind):
    values, spool = np.arange(20_000).astype(kind), Spool("the rows")
    spool.add(values)
    orders = [np.random.default_rng(seed).permutation(len(values)) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for order, found in zip(orders, pool.map(spool.column().read, orders), strict=True):
            assert found.tolist() == values[order].tolist()
