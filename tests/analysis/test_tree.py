import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt_widgets import Checkpoint
from ckpt_widgets.analysis.tree import Tree
from ckpt_widgets.analysis.tree.outline import Outline, icicle, open_largest, open_to
from tests.toy_model import NBYTES, toy_model


def tree_of(tensors, **options):
    if not isinstance(tensors, dict):
        tensors = {key: np.zeros(2) for key in tensors}
    return Tree(Checkpoint(tensors).frame, ".", **options)


def labels(branches):
    return [branches[child].label for child in branches.order("name")]


def test_equal_blocks_fold_and_the_odd_one_stays():
    root = tree_of(toy_model()).root
    assert labels(root) == ["embed.weight", "layers", "lm_head.weight"]
    blocks = root[1].branches
    assert labels(blocks) == ["{0–6, 8–11}", "7"]
    assert (blocks[0].repeats, blocks.params.tolist()) == (11, [2200, 328])


def test_a_chain_of_only_children_is_one_node():
    keys = [f"model.layers.{layer}.{name}" for layer in range(32) for name in "ab"]
    root = tree_of(keys).root
    assert (labels(root), root[0].repeats) == (["model.layers.0–31"], 32)


def test_another_dtype_a_missing_tensor_or_a_mark_breaks_a_block_out():
    tensors = {f"h.{block}.{name}": np.zeros(2) for block in range(6) for name in "ab"}
    tensors["h.0.a"] = np.zeros(2, "f2")
    del tensors["h.1.b"]
    odd = np.array([key == "h.5.a" for key in tensors])
    assert labels(tree_of(tensors, odd=odd).root[0].branches) == ["0", "1.a", "2–4", "5"]


def test_numbered_names_fold_from_three_on():
    keys = ["bn1.w", "bn2.w", "layers_0.w", "layers_1.w", "layers_2.w"]
    assert labels(tree_of(keys).root) == ["bn1.w", "bn2.w", "layers_0–2.w"]


def test_order_is_natural_or_by_size():
    tree = tree_of({"b10": np.zeros(3), "b2": np.zeros(1), "A": np.zeros(2)}, fold=False)
    assert labels(tree.root) == ["A", "b2", "b10"]
    assert [line.node.label for line in Outline(tree, "params", descending=True).lines(0, 9)] == ["b10", "A", "b2"]


def test_icicle_cells_nest_and_count_ties_once():
    cells = {cell.address: cell for cell in icicle(tree_of(toy_model()))}
    top = [cell for address, cell in cells.items() if len(address) == 1]
    assert (sum(cell.nbytes for cell in top), sum(cell.width for cell in top)) == (NBYTES, pytest.approx(1))
    for address, cell in cells.items():
        parent = cells.get(address[:-1], cell)
        assert parent.start - 1e-9 <= cell.start <= cell.start + cell.width <= parent.start + parent.width + 1e-9


SEGMENTS = st.sampled_from(["0", "1", "2", "01", "10", "a", "a1", "a2", "a3", "", "#", "²", "x\0y", "x\0z", "9" * 30])
SIZES = st.dictionaries(
    st.lists(SEGMENTS, min_size=1, max_size=4).map(".".join), st.integers(1, 2), min_size=1, max_size=30
)


@given(SIZES, st.booleans())
def test_every_key_is_reached_once_and_sums_add_up(sizes, fold):
    tree = tree_of({key: np.zeros(size) for key, size in sizes.items()}, fold=fold)
    open_largest(tree, 1000)
    addresses = [open_to(tree, row) for row in range(len(tree.keys))]
    outline = Outline(tree)
    lines = list(outline.lines(0, outline.total))
    assert sorted(line.node.key for line in lines if line.node.key is not None) == sorted(tree.keys)
    assert [lines[outline.line_of(address)].node.path for address in addresses] == tree.keys
    assert [line.address for line in outline.lines(3, 7)] == [line.address for line in lines[3:7]]
    for line in lines:
        assert np.flatnonzero(line.node.holds(tree.keys)).tolist() == line.node.rows.tolist()
        assert line.parent < 0 or lines[line.parent].address == line.address[:-1]
        if below := line.node.children:
            assert below.params.sum() == sum(sizes[tree.keys[row]] for row in line.node.rows)
