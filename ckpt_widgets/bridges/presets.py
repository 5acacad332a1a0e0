"""Rule text for porting a network between torch and Paddle, written for the keys that it has."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckpt_widgets.bridges.linears import Side, Verdict, judge_matrices
from ckpt_widgets.core.keys import fold
from ckpt_widgets.rules.writing import pattern_for, quote

_CELLS = {"cell": "", "cell_fw": "", "cell_bw": "_reverse"}  # Paddle's cell, and the ending of torch's names
_SECOND_NAME = re.compile(r"(?:(.*)\.)?(\d+)\.(cell(?:_fw|_bw)?)\.weight_ih")


class _Rule(NamedTuple):
    """A rule on the keys of one module."""

    module: str
    pattern: str
    template: str = ""
    ops: str = ""
    comment: str = ""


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
        rules += (_Rule(module, "weight", leaf) for module in modules if torch.has(module, "weight"))
    everywhere = {
        "running_mean": "running_mean$ -> _mean",
        "running_var": "running_var$ -> _variance",
        "num_batches_tracked": "num_batches_tracked$ | drop",
    }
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
                rules.append(_Rule(module, leaf, "weight"))
    return _text(rules, {"_mean": "_mean$ -> running_mean", "_variance": "_variance$ -> running_var"}, paddle)


def _transposes(verdicts: dict[str, Verdict]) -> Iterator[_Rule]:
    for module, (is_linear, is_certain) in verdicts.items():
        if is_linear:
            yield _Rule(module, "weight", ops="transpose", comment="" if is_certain else "check: taken for a Linear")
        elif not is_certain:
            yield _Rule(module, "weight", comment="check: taken for an embedding, so not transposed")


def _split_attention(module: str, torch: Side, paddle: Side) -> Iterator[_Rule]:
    def split(leaf: str) -> str:
        size = torch.records[torch.key(module, leaf)].shape[0] // 3
        return f"split 0 {size} {size} {size} groups=1"

    if paddle.has(module, "in_proj_weight"):  # a port that kept torch's layout
        return
    if torch.has(module, "in_proj_weight"):
        yield _Rule(module, "in_proj_weight", "{q,k,v}_proj.weight", f"{split('in_proj_weight')} | transpose")
    else:  # keys and values have widths of their own
        yield _Rule(module, "{q,k,v}_proj_weight", "{q,k,v}_proj.weight", "transpose")
    if torch.has(module, "in_proj_bias"):
        yield _Rule(module, "in_proj_bias", "{q,k,v}_proj.bias", split("in_proj_bias"))


def _join_attention(module: str, torch: Side, paddle: Side) -> Iterator[_Rule]:
    names = ("q_proj.weight", "k_proj.weight", "v_proj.weight", "out_proj.weight")
    if torch.has(module, names[0]) or not all(paddle.has(module, name) for name in names):
        return
    is_certain = torch.has(module, "in_proj_weight") or torch.has(module, "q_proj_weight")
    comment = "" if is_certain else "check: taken for a MultiheadAttention"
    if len({paddle.records[paddle.key(module, name)].shape for name in names[:3]}) == 1:
        yield _Rule(module, "{q,k,v}_proj.weight", "in_proj_weight", "concat 0 groups=1", comment)
    else:
        yield _Rule(module, "{q,k,v}_proj.weight", "{q,k,v}_proj_weight", comment=comment)
    if paddle.has(module, "q_proj.bias"):
        yield _Rule(module, "{q,k,v}_proj.bias", "in_proj_bias", "concat 0 groups=1")


def _add_second_names(module: str, torch: Side) -> Iterator[_Rule]:
    """Paddle lists each weight of a recurrent layer twice: as torch does, and under its cell."""
    for cell in ("cell_fw", "cell_bw") if torch.has(module, "weight_ih_l0_reverse") else ("cell",):
        ending = f"_l{{layer}}{_CELLS[cell]}"
        if torch.has(module, "weight_hr_l0"):  # an LSTM's projection, which has the second name alone
            yield _Rule(module, f"weight_hr{ending}", f"{{layer}}.{cell}.weight_ho", "transpose")
        yield _Rule(module, f"{{*name}}{ending}", f"{{layer}}.{cell}.{{name}}", "copy")


def _drop_second_names(torch: Side, paddle: Side) -> Iterator[_Rule]:
    for match in filter(None, map(_SECOND_NAME.fullmatch, paddle.records)):
        module, layer, cell = match[1] or "", match[2], match[3]
        ending, has_both = f"_l{{layer}}{_CELLS[cell]}", paddle.has(module, "weight_ih_l0")
        if not has_both and not torch.has(module, "weight_ih_l0"):
            continue
        if paddle.has(module, f"{layer}.{cell}.weight_ho"):
            yield _Rule(module, f"{{layer}}.{cell}.weight_ho", f"weight_hr{ending}", "transpose")
        second = f"{{layer}}.{cell}.{{*name}}"
        yield _Rule(module, second, ops="drop") if has_both else _Rule(module, second, f"{{name}}{ending}")


def _text(rules: list[_Rule], everywhere: dict[str, str], source: Side) -> str:
    """One line for all the layers of a template where they agree, and a line each where they do not."""
    modules = {key[: dot.start()] for key in source.records for dot in re.finditer(r"\.", key)}
    layers = Counter(map(fold, modules))
    agreeing = Counter(rule._replace(module=fold(rule.module)) for rule in rules)
    lines = []
    for rule in rules:
        template = fold(rule.module)
        is_shared = "#" not in rule.module and agreeing[rule._replace(module=template)] == layers[template] > 1
        place = f"{pattern_for(template) if is_shared else quote(rule.module)}." if rule.module else ""
        line = f"^{place}{rule.pattern}$"
        line += f" -> {place}{rule.template}" * bool(rule.template) + f" | {rule.ops}" * bool(rule.ops)
        line = line if rule.template or rule.ops else f"# {line}"
        lines.append(f"{line}  # {rule.comment}" if rule.comment else line)
    lines += (line for leaf, line in everywhere.items() if source.modules_with(leaf))
    return "".join(f"{line}\n" for line in dict.fromkeys(lines))
