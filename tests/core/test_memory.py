import itertools

import numpy as np
import pytest

from kerf.core.memory import Dataflow, Op


def random_flow(seed, count=6):
    rng = np.random.default_rng(seed)
    ops = [
        Op(
            tuple(set(rng.integers(made, size=rng.integers(1, 3)).tolist())),
            (made,),
            bool(rng.random() < 0.4),
            int(rng.choice([0, 0, 16])),
        )
        for made in range(1, count + 1)
    ]
    sizes = dict(enumerate(rng.choice([16, 32, 32, 96], count + 1).tolist()))
    return Dataflow(ops, sizes, set(sizes) - {t for op in ops for t in op.inputs})


def is_valid(flow):
    ready = {0}
    return all(set(op.inputs) <= ready and not ready.update(op.outputs) for op in flow.ops)


def test_a_residual_block_needs_three_maps_and_its_sum_none_of_its_own():
    ops = [Op((0,), (1,)), Op((1,), (2,)), Op((0, 2), (3,), in_place=True)]
    flow = Dataflow(ops, dict.fromkeys(range(4), 100), {3})
    assert flow.live_bytes() == [200, 300, 200]


@pytest.mark.parametrize("seed", range(20))
def test_the_order_is_the_best_of_all(seed):
    flow = random_flow(seed)
    valid = filter(is_valid, map(flow.reordered, itertools.permutations(range(len(flow.ops)))))
    found = flow.reordered(flow.best_order())
    assert is_valid(found)
    assert max(found.live_bytes()) == min(max(each.live_bytes()) for each in valid)


@pytest.mark.parametrize("seed", range(20))
def test_no_tensor_is_written_over_before_its_last_reader(seed):
    flow = random_flow(seed, count=14)
    offsets, arena = flow.offsets(), np.full(sum(flow.sizes.values()) + 16 * 14, -1)

    def bytes_of(tensor):
        return arena[offsets[tensor] : offsets[tensor] + flow.sizes[tensor]]

    bytes_of(0)[:] = 0
    for op in flow.ops:
        assert all((bytes_of(tensor) == tensor).all() for tensor in op.inputs)
        bytes_of(op.outputs[0])[:] = op.outputs[0]
        assert op.in_place or all((bytes_of(tensor) == tensor).all() for tensor in op.inputs)
    assert all((bytes_of(tensor) == tensor).all() for tensor in flow.outputs)
    assert np.flatnonzero(arena >= 0).max() < 1.2 * max(flow.live_bytes())
