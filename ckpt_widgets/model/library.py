"""What the class that a config names says about its model. Asking imports transformers."""

import copy
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ckpt_widgets.model.config import Config, as_size, sections_of

_MOST_REPEATS = 2048  # of layers or experts: building each takes time, and a config may state any number


@dataclass(frozen=True)
class Loaded:
    """A file's model as transformers holds it in memory. It changes many models' keys as it loads them."""

    model: Any  # on the meta device
    keys: dict[str, str]  # each key of the file that is only renamed or not at all, to its key in memory
    reworked: dict[str, str]  # the same for those that are joined, cut or transposed

    @property
    def renamed(self) -> dict[str, str]:
        return {key: loaded for key, loaded in self.keys.items() if key != loaded}

    def layer_of(self, key: str) -> Any | None:
        """The module that holds a key of the file."""
        return self.model.get_submodule(self.keys[key].rpartition(".")[0]) if key in self.keys else None

    def absent(self) -> list[str]:
        """The parameters that loading the file leaves at random values."""
        state = self.model.state_dict(keep_vars=True)
        present = {id(state[key]) for key in (*self.keys.values(), *self.reworked.values())}
        return [key for key, parameter in self.model.named_parameters() if id(parameter) not in present]


def empty_model(config: Config) -> Any | None:
    """On the meta device. None if transformers is absent, or cannot build it from sizes alone."""
    fields = [(str(name), value) for section in sections_of(config.values) for name, value in section.items()]
    # Those fields can name code or files to fetch.
    if not config.architectures or any(re.search("auto_map|implementation|backbone", name) for name in config.values):
        return None
    if any(re.search("layers?$|depth|experts$", name) and as_size(value) > _MOST_REPEATS for name, value in fields):
        return None
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import torch
        import transformers

        kind = getattr(transformers, config.architectures[0])
        if issubclass(kind, transformers.PreTrainedModel):
            with torch.device("meta"):
                return kind(kind.config_class.from_dict(copy.deepcopy(dict(config.values))))
    return None


def as_loaded(config: Config, keys: Iterable[str]) -> Loaded | None:
    """None where `empty_model` is, and before transformers 5."""
    if (model := empty_model(config)) is None:
        return None
    with suppress(ImportError, AttributeError, TypeError):
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        steps, state = get_model_conversion_mapping(model), model.state_dict()
        renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        others: list[Any] = [step for step in steps if not isinstance(step, WeightRenaming)]
        loaded = Loaded(model, {}, {})
        for key in keys:
            new, rework = rename_source_key(key, renamings, others, model.base_model_prefix, state)
            if new in state:
                (loaded.reworked if rework else loaded.keys)[key] = new
            elif key in state:
                loaded.keys[key] = key
        return loaded
    return None
