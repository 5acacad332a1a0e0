"""The two models of a port, with their inputs."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckpt_widgets.verify.frameworks import Runner, runner_for
from ckpt_widgets.verify.outputs import select, selectors


@dataclass(frozen=True, eq=False, repr=False)
class Models:
    """As the user gave them. The source may be the path of a recording."""

    source_model: Any
    target_model: Any
    example_inputs: Any
    target_inputs: Any = None
    outputs: Any = None

    @property
    def is_recorded(self) -> bool:
        return isinstance(self.source_model, str | os.PathLike)

    def source_runner(self) -> Runner:
        runner = runner_for(self.source_model, "The source model")
        runner.select = partial(select, selectors(self.outputs)[0], "source")
        return runner

    def target_runner(self) -> Runner:
        runner = runner_for(self.target_model, "The target model")
        runner.select = partial(select, selectors(self.outputs)[1], "target")
        return runner
