import numpy as np

import ckpt_widgets as cw
from ckpt_widgets.assist.links import FINISH, link
from ckpt_widgets.assist.writing import rules_for
from ckpt_widgets.core.values import read_array
from ckpt_widgets.rules.ops.layout import Unsqueeze
from ckpt_widgets.rules.ops.parts import Split

RANDOM = np.random.default_rng(0)


def assert_gives(source, rules, expected):
    made = cw.Converter(source, expected, rules).as_plan().tensors()
    assert made.keys() == expected.keys()
    for key, values in expected.items():
        assert np.array_equal(read_array(made[key]), values), (key, rules)


def test_a_where_does_not_catch_tensors_that_an_earlier_line_reshaped():
    source = {f"se.{i}.w": RANDOM.random((4, 4, 1, 1)) for i in range(3)}
    source |= {key: RANDOM.random((3, 5)) for key in ("a.x", "b.y", "c.z")}
    target = {key: values.squeeze() if values.ndim == 4 else values.T for key, values in source.items()}
    assert_gives(source, cw.Converter(source, target).suggest(), target)


def test_a_later_pass_sees_the_shapes_that_the_pass_before_it_left():
    source = {f"h.{i}.{leaf}": RANDOM.random(shape) for i in range(2) for leaf, shape in (("qk", (8, 3)), ("b", 8))}
    target, links = {}, []
    for i in range(2):
        q, k = np.split(source[f"h.{i}.qk"], 2)
        target |= {f"h.{i}.q": q, f"h.{i}.k": k[..., None], f"h.{i}.b": source[f"h.{i}.b"]}
        links.append(link(f"h.{i}.qk", [f"h.{i}.q", f"h.{i}.k"], [Split(0)]))
        links.append(link(f"h.{i}.k", f"h.{i}.k", [Unsqueeze(2)], stage=FINISH))
    assert_gives(source, rules_for(cw.Converter(source, target).as_plan(), links), target)
