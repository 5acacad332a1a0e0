"""What the flags that several commands share stand for."""

from argparse import Namespace

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.rules import read_rules


def source_of(options: Namespace) -> Checkpoint:
    return Checkpoint(options.source, options.group, join=options.join)


def rules_of(options: Namespace) -> str:
    """The file's rules, then those given one by one."""
    saved = read_rules(options.rules).splitlines() if options.rules else []
    return "".join(f"{line}\n" for line in [*saved, *options.rule])


def problem_lines(*checkpoints: Checkpoint) -> list[str]:
    return [f"problem: {problem}" for checkpoint in checkpoints for problem in checkpoint.problems]
