"""Whatever order the search finds, the ops that are solved from it must give that order."""

import numpy as np
import pytest

import ckpt_widgets as cw
from ckpt_widgets.assist.port.layouts import arrangement, selection
from ckpt_widgets.assist.port.reading.addresses import Grid


def applied(ops, array):
    return cw.Converter({"w": array}, rules=" | ".join(["w -> v", *map(str, ops)])).state_dict()["v"].numpy()


def regrouped(random, array):
    """With some neighbouring axes as one."""
    shape = list(array.shape)
    while len(shape) > 1 and random.random() < 0.5:
        axis = random.integers(len(shape) - 1)
        shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    return array.reshape(shape)


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_elements_is_reproduced(seed):
    random = np.random.default_rng(seed)
    for _ in range(40):
        sizes = random.integers(1, 5, random.integers(1, 5))
        moved = np.arange(sizes.prod()).reshape(sizes)
        source = regrouped(random, moved)
        for axis, size in enumerate(sizes):
            orders = [np.arange(size), np.arange(size), np.arange(size)[::-1], random.permutation(size)]
            moved = moved.take(orders[random.integers(4)], axis)
        target = regrouped(random, moved.transpose(random.permutation(len(sizes))))
        ops = arrangement(Grid.of(target), source.shape, Grid.of(np.arange(target.size)), target.shape)
        assert np.array_equal(applied(ops, source), target), ops


def test_any_selection_is_reproduced():
    random = np.random.default_rng(0)
    for _ in range(100):
        groups, blocks, block = random.integers(1, 5, 3)
        whole = np.arange(groups * blocks * block)
        picked = whole.reshape(groups, blocks, block)[:, random.permutation(blocks)[: random.integers(1, 5)]].ravel()
        assert np.array_equal(applied(selection(0, picked, len(whole)), whole), picked)
