"""Making a config's class, labels and ties follow the model's head."""

import re
from collections.abc import Mapping
from typing import Any

from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.config import Config
from ckpt_widgets.model.config_fit.edit import ConfigEdit
from ckpt_widgets.model.config_fit.fields import sections
from ckpt_widgets.model.ties import differ, embedding_of, head_name, heads, left_out_copies, tie_scales_output

_TIE = "tie_word_embeddings"
_CLASS_ENDING = re.compile(r"(For[A-Z]\w*|(With)?LMHeadModel|DoubleHeadsModel|Model)$")
_LANGUAGE_HEAD = re.compile(
    r"(lm_head|embed_out|cls|predictions|vocab_(transform|layer_norm|projector)|generator_\w+)\."
)
_TASK_HEAD = re.compile(r"(score|classifier|pre_classifier|classification_head|qa_outputs)\.")
_CLASS_BY_TASK = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_LABEL_FIELDS = ("id2label", "label2id", "num_labels", "problem_type", "pad_token_id")


def follow_adapter(
    edit: ConfigEdit, tensors: Tensors, adapter_config: Mapping[str, Any], trained_config: Mapping[str, Any]
) -> Tensors:
    """Make the model the class that the adapter was trained as. The result lacks the head that it no longer has.

    `trained_config` is the config.json that a trainer saved beside the adapter.
    """
    if not any(map(is_in_task_head, tensors)):
        return tensors
    for name in _LABEL_FIELDS:
        if trained_config.get(name) is not None:
            edit.set((name,), trained_config[name])
    mapping = adapter_config.get("auto_mapping")
    stated = [mapping.get("base_model_class")] if isinstance(mapping, dict) else []
    own = Config(edit.values).architectures
    if own and (ending := _CLASS_BY_TASK.get(str(adapter_config.get("task_type")))):
        stated.append(_CLASS_ENDING.sub(ending, own[0]))
    classes = [name for name in stated if str(name).endswith(("Classification", "QuestionAnswering"))]
    if not classes:
        if Config(edit.values).is_language_model or not own:
            edit.doubt(
                ["architectures", "id2label"], "the adapter adds a head with labels, and does not name its class"
            )
        return tensors
    edit.set(("architectures",), classes[:1])
    return {key: record for key, record in tensors.items() if not _LANGUAGE_HEAD.match(key)}


def is_in_task_head(key: str) -> bool:
    return bool(_TASK_HEAD.match(key))


def is_in_head(key: str) -> bool:
    return bool(_LANGUAGE_HEAD.match(key)) or is_in_task_head(key)


def follow_class(edit: ConfigEdit, before: Tensors, after: Tensors, *, is_tied: bool) -> None:
    """A model that has lost its head is its family's bare model. One that has another head is another class."""
    own = Config(edit.values).architectures
    had, has = (set(filter(is_in_head, keys)) for keys in (before, after))
    modules = [{key.partition(".")[0] for key in keys} for keys in (had, has)]
    if not own or modules[0] == modules[1]:
        return
    if is_tied and modules[0] ^ modules[1] <= {"lm_head", "embed_out"}:
        return
    if not has and _CLASS_ENDING.search(own[0]):
        edit.set(("architectures",), [_CLASS_ENDING.sub("Model", own[0])])
    else:
        edit.doubt(["architectures"], f"the head is {listed(sorted(modules[1]))} now, which {own[0]} may not load")


def follow_ties(edit: ConfigEdit, tensors: Tensors, *, was_tied: bool, stores_ties_once: bool) -> Tensors:
    """Tie or untie the head, as its values say. The result has every key that an untied model needs."""
    embedding = tensors.get(embedding_of(tensors) or "")
    if embedding is None:
        return tensors
    alike = {key: tensors[key] for key in heads(tensors) if tensors[key].shape == embedding.shape}
    if not was_tied:
        if (
            stores_ties_once
            and embedding.identity
            and any(head.identity == embedding.identity for head in alike.values())
        ):
            set_tie(edit, True)
        return tensors
    own = [key for key, head in alike.items() if head.dtype == embedding.dtype and differ(head, embedding)]
    if not own or tie_scales_output(Config(edit.values)):
        return tensors
    set_tie(edit, False)
    edit.cautions.append(f"{own[0]} differs from the embedding, so the config no longer ties the two.")
    return untied_tensors(tensors, edit.values)


def untied_tensors(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """With a copy under each key that a tied model leaves out."""
    left_out = left_out_copies(tensors)
    if Config(config).is_language_model and not heads(tensors) and (embedding := embedding_of(tensors)):
        left_out[head_name(tensors)] = embedding
    return tensors | {key: tensors[to] for key, to in left_out.items()}


def set_tie(edit: ConfigEdit, is_tied: bool) -> None:
    for path, _ in list(sections(edit.values)):
        if path in ((), ("text_config",)):
            edit.set((*path, _TIE), is_tied)
