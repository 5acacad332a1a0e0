"""`port`: from two models to the rules between them, with proof."""

from typing import Any

from ckpt_widgets.assist.port import Models, port_rules
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError


def port(
    source_model: Any,
    target_model: Any,
    example_inputs: Any,
    *,
    target_inputs: Any = None,
    outputs: Any = None,
    time_limit: float | None = 120,
) -> Converter:
    """Find rules by running both models, which may be torch, Paddle, Keras 3 or Flax NNX. Neither is changed.

    The result's `verification` is the proof, or says where and why the models differ. `target_inputs` is for a target
    that takes other arguments, `outputs` says which outputs to compare, and `time_limit` bounds the search in seconds.
    """
    if time_limit is not None and not (isinstance(time_limit, int | float) and time_limit >= 0):
        raise CheckpointError(f"time_limit={time_limit!r} is no number of seconds. For no limit, pass None.")
    models = Models(source_model, target_model, example_inputs, target_inputs, outputs)
    models.source_runner(), models.target_runner()  # refuses what cannot be run, before it is opened
    converter = Converter(source_model, target_model)
    report = port_rules(converter.as_plan(), models, time_limit)
    converter.rules, converter.verification = report.rules, report
    return converter
