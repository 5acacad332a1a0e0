from ckpt_widgets.analysis.overlap import Prefix, key_overlap, top_prefixes


def test_top_prefixes_have_their_shares():
    keys = ["a.x", "b.x", "b.y", "b.z", "c.x", "c.y", "d", "b.w"]
    assert top_prefixes(keys) == [Prefix("b", 4, 0.5), Prefix("c", 2, 0.25), Prefix("a", 1, 0.125)]


def test_overlap_runs_both_ways_and_groups_the_rest():
    overlap = key_overlap(["head.w", "bn.w", "enc.0.w", "enc.1.w"], ["head.w", "dec.w"])
    assert (overlap.shared, overlap.source_share, overlap.target_share) == (1, 0.25, 0.5)
    assert list(overlap.source_only.items()) == [("enc", ["enc.0.w", "enc.1.w"]), ("bn", ["bn.w"])]
    assert overlap.target_only == {"dec": ["dec.w"]}


def test_empty_sides():
    assert top_prefixes([]) == []
    assert key_overlap([], []).source_share == 0
