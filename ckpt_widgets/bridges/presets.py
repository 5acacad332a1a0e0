"""Rule text for porting a network between torch and Paddle, written for the keys that it has."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckpt_widgets.bridges.linears import Side, Verdict, judge_matrices
from ckpt_widgets.model.templates import fold
from ckpt_widgets.rules import TEXT, Capture, Choices, Comment, Line, Name, Pattern, Rule, print_rule, print_rules
from ckpt_widgets.rules.ops.base import Copy, Drop, Op
from ckpt_widgets.rules.ops.layout import Transpose
from ckpt_widgets.rules.ops.parts import Concat, Split

_CELLS = {"cell": "", "cell_fw": "", "cell_bw": "_reverse"}  # Paddle's cell, and the ending of torch's names
_SECOND_NAME = re.compile(r"(?:(.*)\.)?(\d+)\.(cell(?:_fw|_bw)?)\.weight_ih")
_LAYER, _LEAF = Capture("layer"), Capture("name", TEXT)
_QKV = Choices((Name("q"), Name("k"), Name("v")))
_WEIGHT, _IN_WEIGHT, _IN_BIAS = Name("weight"), Name("in_proj_weight"), Name("in_proj_bias")
_QKV_WEIGHTS, _QKV_BIASES = Name(_QKV, "_proj.weight"), Name(_QKV, "_proj.bias")
_TORCH_QKV_WEIGHTS = Name(_QKV, "_proj_weight")
_STATISTICS = {"running_mean": "_mean", "running_var": "_variance"}
_TRANSPOSE, _CONCAT = (Transpose(),), (Concat(0, groups=1),)


class _Rule(NamedTuple):
    """A rule on the keys of one module."""

    module: str
    pattern: Name
    template: Name | None = None
    ops: tuple[Op, ...] = ()
    guess: str = ""


def torch_to_paddle(source: Any, target: Any = None) -> str:
    """Rules from a torch model or checkpoint to Paddle. A line that rests on a guess ends in `# check`."""
    torch, paddle = Side(source), Side(target)
    rules = list(_transposes(judge_matrices(torch, torch, paddle)))
    for module in torch.modules_with("in_proj_weight") + torch.modules_with("q_proj_weight"):
        rules += _split_attention(module, torch, paddle)
    for module in torch.modules_with("weight_ih_l0"):
        rules += _add_second_names(module, torch)
    for leaf in ("scale", "_weight"):  # InstanceNorm and PReLU
        modules = (module for module in paddle.modules_with(leaf) if not paddle.has(module, "weight"))
        rules += (_Rule(module, _WEIGHT, Name(leaf)) for module in modules if torch.has(module, "weight"))
    everywhere = {old: _leaf_rule(old, Name(new)) for old, new in _STATISTICS.items()}
    everywhere["num_batches_tracked"] = _leaf_rule("num_batches_tracked", None, Drop())
    return _text(rules, everywhere, torch)


def paddle_to_torch(source: Any, target: Any = None) -> str:
    """Rules from a Paddle model or checkpoint to torch. A line that rests on a guess ends in `# check`."""
    paddle, torch = Side(source), Side(target)
    rules = list(_transposes(judge_matrices(paddle, torch, paddle)))
    for module in paddle.modules_with("q_proj.weight"):
        rules += _join_attention(module, torch, paddle)
    rules += dict.fromkeys(_drop_second_names(torch, paddle))
    for leaf, layer in (("scale", "instance_norm"), ("_weight", "p_re_lu")):
        for module in paddle.modules_with(leaf):
            is_that_layer = paddle.records[paddle.key(module, leaf)].native_name.startswith(layer)
            if (is_that_layer or torch.has(module, "weight")) and not paddle.has(module, "weight"):
                rules.append(_Rule(module, Name(leaf), _WEIGHT))
    return _text(rules, {old: _leaf_rule(old, Name(new)) for new, old in _STATISTICS.items()}, paddle)


def _leaf_rule(leaf: str, template: Name | None, *ops: Op) -> Rule:
    return Rule(Pattern(Name(leaf), at_end=True), template, ops)


def _transposes(verdicts: dict[str, Verdict]) -> Iterator[_Rule]:
    for module, (is_linear, is_certain) in verdicts.items():
        if is_linear:
            yield _Rule(module, _WEIGHT, ops=_TRANSPOSE, guess="" if is_certain else "taken for a Linear")
        elif not is_certain:
            yield _Rule(module, _WEIGHT, guess="taken for an embedding, so not transposed")


def _split_attention(module: str, torch: Side, paddle: Side) -> Iterator[_Rule]:
    def split(leaf: str) -> Split:
        return Split(0, (torch.records[torch.key(module, leaf)].shape[0] // 3,) * 3, groups=1)

    if paddle.has(module, "in_proj_weight"):  # a port that kept torch's layout
        return
    if torch.has(module, "in_proj_weight"):
        yield _Rule(module, _IN_WEIGHT, _QKV_WEIGHTS, (split("in_proj_weight"), Transpose()))
    else:  # keys and values have widths of their own
        yield _Rule(module, _TORCH_QKV_WEIGHTS, _QKV_WEIGHTS, _TRANSPOSE)
    if torch.has(module, "in_proj_bias"):
        yield _Rule(module, _IN_BIAS, _QKV_BIASES, (split("in_proj_bias"),))


def _join_attention(module: str, torch: Side, paddle: Side) -> Iterator[_Rule]:
    names = ("q_proj.weight", "k_proj.weight", "v_proj.weight", "out_proj.weight")
    if torch.has(module, names[0]) or not all(paddle.has(module, name) for name in names):
        return
    is_certain = torch.has(module, "in_proj_weight") or torch.has(module, "q_proj_weight")
    guess = "" if is_certain else "taken for a MultiheadAttention"
    if len({paddle.records[paddle.key(module, name)].shape for name in names[:3]}) == 1:
        yield _Rule(module, _QKV_WEIGHTS, _IN_WEIGHT, _CONCAT, guess)
    else:
        yield _Rule(module, _QKV_WEIGHTS, _TORCH_QKV_WEIGHTS, guess=guess)
    if paddle.has(module, "q_proj.bias"):
        yield _Rule(module, _QKV_BIASES, _IN_BIAS, _CONCAT)


def _torch_name(leaf: str | Capture, cell: str) -> Name:
    return Name(leaf, "_l", _LAYER, _CELLS[cell])


def _second_name(leaf: str | Capture, cell: str) -> Name:
    return Name.dotted([_LAYER, cell, leaf])


def _add_second_names(module: str, torch: Side) -> Iterator[_Rule]:
    """Paddle lists each weight of a recurrent layer twice: as torch does, and under its cell."""
    for cell in ("cell_fw", "cell_bw") if torch.has(module, "weight_ih_l0_reverse") else ("cell",):
        if torch.has(module, "weight_hr_l0"):  # an LSTM's projection, which has the second name alone
            yield _Rule(module, _torch_name("weight_hr", cell), _second_name("weight_ho", cell), _TRANSPOSE)
        yield _Rule(module, _torch_name(_LEAF, cell), _second_name(_LEAF, cell), (Copy(),))


def _drop_second_names(torch: Side, paddle: Side) -> Iterator[_Rule]:
    for match in filter(None, map(_SECOND_NAME.fullmatch, paddle.records)):
        module, layer, cell = match[1] or "", match[2], match[3]
        has_both = paddle.has(module, "weight_ih_l0")
        if not has_both and not torch.has(module, "weight_ih_l0"):
            continue
        if paddle.has(module, f"{layer}.{cell}.weight_ho"):
            yield _Rule(module, _second_name("weight_ho", cell), _torch_name("weight_hr", cell), _TRANSPOSE)
        if has_both:
            yield _Rule(module, _second_name(_LEAF, cell), ops=(Drop(),))
        else:
            yield _Rule(module, _second_name(_LEAF, cell), _torch_name(_LEAF, cell))


def _text(rules: list[_Rule], everywhere: dict[str, Rule], source: Side) -> str:
    """One line for all the layers of a template where they agree, and a line each where they do not."""
    modules = {key[: dot.start()] for key in source.records for dot in re.finditer(r"\.", key)}
    layers = Counter(map(fold, modules))
    agreeing = Counter(rule._replace(module=fold(rule.module)) for rule in rules)
    lines: list[Line] = []
    for rule in rules:
        folded = fold(rule.module)
        if "#" not in rule.module and agreeing[rule._replace(module=folded)] == layers[folded] > 1:
            lines.append(_line(rule, Name.numbered(folded)))
        else:
            lines.append(_line(rule, Name.key(rule.module) if rule.module else Name()))
    lines += (line for leaf, line in everywhere.items() if source.modules_with(leaf))
    return print_rules(dict.fromkeys(lines))


def _line(rule: _Rule, module: Name) -> Line:
    pattern = Pattern.whole(Name.dotted([module, rule.pattern]))
    template = rule.template and Name.dotted([module, rule.template])
    line = Rule(pattern, template, rule.ops, comment=rule.guess, check=bool(rule.guess))
    return line if template or rule.ops else Comment(print_rule(line))  # it only says what was guessed
