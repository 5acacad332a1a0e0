"""The config of an exported model: its donor's, made to describe the weights that are written."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.ledger import Ledger
from ckpt_widgets.export.request import Request
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Tensors
from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE, CONFIG_FILE, VOCABULARY, Config, config_of
from ckpt_widgets.model.config_fit import head, labels, sizes
from ckpt_widgets.model.config_fit.check import mismatches
from ckpt_widgets.model.config_fit.edit import ConfigEdit
from ckpt_widgets.model.config_fit.fields import sections, shapes_of
from ckpt_widgets.model.folders.kind import FolderKind, ModelFolder
from ckpt_widgets.model.library import as_loaded
from ckpt_widgets.model.quantization.binding import bind_quantized
from ckpt_widgets.model.quantization.plain import leaving_out, plain_config
from ckpt_widgets.model.quantization.writing.config import quantization_config
from ckpt_widgets.model.templates import fold_all
from ckpt_widgets.model.ties import config_ties_head, embedding_of, heads, left_out_copies
from ckpt_widgets.rules.ops.layout import Pad

_LOADABLE_FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPE_FIELDS = ("dtype", "torch_dtype")
_MOST_CHANGES_SHOWN, _LONGEST_VALUE_SHOWN = 20, 60


@dataclass(frozen=True)
class Part:
    """One model of a folder: the whole of most, and one subfolder of a pipeline. Keys lack that subfolder's name."""

    subfolder: str
    kind: FolderKind
    tensors: Tensors
    described: Tensors  # those that its config was written for
    sources: Mapping[str, tuple[str, ...]]  # each key, to the described keys that it was made of
    meta: Mapping[str, Any]

    def file(self, name: str) -> str:
        return f"{self.subfolder}/{name}" if self.subfolder else name


def fit_config(part: Part, edit: ConfigEdit, request: Request, *, is_dequantized: bool) -> Part:
    """Change the config to follow the weights. The result has the tensors that such a config needs, and no others."""
    if not edit.values or part.kind.config_file == ADAPTER_CONFIG_FILE:  # lora/ has made that one follow already
        return part
    described = Checkpoint(Contents({MAIN_GROUP: part.described}, sidecars={CONFIG_FILE: dict(edit.values)}))
    tensors, was_tied, stated = part.tensors, config_ties_head(described), dict(edit.values)
    _follow_quantization(edit, part, described, is_dequantized=is_dequantized)
    if made := quantization_config(part.tensors):
        if described.quantized and not is_dequantized:
            edit.doubt(["quantization_config"], "it describes the newly quantized weights, and not the source's own")
        edit.set(("quantization_config",), made)
    else:
        _follow_dtype(edit, part)
    if request.adapter is not None and not part.subfolder:
        trained = ModelFolder(request.adapter.contents.folder, request.adapter.contents.sidecars)
        tensors = head.follow_adapter(edit, tensors, trained.json(ADAPTER_CONFIG_FILE), trained.json(CONFIG_FILE))
    before, after = shapes_of(part.described, described.quantized), shapes_of(tensors, bind_quantized(tensors, {}))
    if before.by_key != after.by_key or any(keys not in ((key,), ()) for key, keys in part.sources.items()):
        sizes.follow_sizes(edit, before, after, part.sources)
        if "architectures" not in edit.changed:
            head.follow_class(edit, part.described, tensors, is_tied=was_tied)
        _doubt_lost_weights(edit, sizes.lost_weights(before, after, part.sources), tensors)
    if request.adapter is None:
        labels.follow_rows(edit, stated, part.described, tensors, part.sources)
        labels.doubt_moved_tokens(edit, part.described, tensors)
        _caution_on_padded_head(edit, part, request)
    else:
        sizes.adopt_sizes(edit, after)
        if not part.subfolder and _has_merge_untied(request):
            head.set_tie(edit, False)
            tensors = head.untied_tensors(tensors, edit.values)
    if was_tied or part.kind.states_dtype:
        tensors = head.follow_ties(edit, tensors, was_tied=was_tied, stores_ties_once=request.ties == "once")
    return replace(part, tensors=tensors)


def _caution_on_padded_head(edit: ConfigEdit, part: Part, request: Request) -> None:
    if request.conversion is None or not any(name.endswith(VOCABULARY) for name in edit.changed):
        return
    keys = heads(part.tensors) or [embedding_of(part.tensors) or ""]
    if any(isinstance(op, Pad) for key in keys for op in request.conversion.ops_of(key)):
        edit.cautions.append(
            "pad gives the new tokens a score of 0, which can beat every real token. grow starts them at the mean."
        )


def _has_merge_untied(request: Request) -> bool:
    """A merge that parts the head from the embedding says so in the config that it holds in memory."""
    if request.source is None or config_of(request.source).ties_embeddings is not False:
        return False
    return Config(ModelFolder(request.source.contents.folder).json(CONFIG_FILE)).ties_embeddings is not False


def report_config(part: Part, edit: ConfigEdit, ledger: Ledger, *, is_merge: bool) -> None:
    """Say what was set, what may be stale, and what contradicts the weights for certain."""
    file = part.file(part.kind.config_file)
    changed = {name: value for name, value in edit.changed.items() if not name.endswith(_DTYPE_FIELDS)}
    if changed:
        texts = (_shown(name, value) for name, value in changed.items())
        ledger.note(f"{file} follows the weights: {listed(texts, _MOST_CHANGES_SHOWN)}.")
    for caution in edit.cautions:
        ledger.note(caution)
    for name, near in edit.typos.items():
        ledger.warn(f"{file} had no field {name}, so config= added it. Did you mean {near}?")
    prefix = f"{part.subfolder}." if part.subfolder else ""
    for stale in edit.stale:
        example = f'"{prefix}{stale.fields[0]}": ...' if stale.fields else "..."
        subject = f"{listed(stale.fields, 8)} in {file}" if stale.fields else file
        ledger.warn(f"{subject} may be stale: {stale.reason}. Set it with config={{{example}}}.")
    doubted = {name for stale in edit.stale for name in stale.fields}
    shapes = shapes_of(part.tensors, bind_quantized(part.tensors, {}))
    for mismatch in mismatches(edit.values, part.tensors, shapes) if edit.values else ():
        if mismatch.field not in doubted:
            ledger.warn(f'{file} is stale. {mismatch.message} Set it with config={{"{prefix}{mismatch.field}": ...}}.')
    loaded = as_loaded(Config(edit.values), part.tensors) if is_merge and "architectures" in edit.changed else None
    if loaded and (absent := loaded.absent()):
        ledger.warn(
            f"{edit.values['architectures'][0]} has {listed(absent)}, which neither the base nor the adapter holds, "
            "so a loader would make them up. Training did so too: add their module to modules_to_save."
        )
    is_explained = edit.stale or edit.changed.keys() & {"architectures", "tie_word_embeddings"}
    if (
        part.kind.config_file == CONFIG_FILE
        and edit.values
        and not is_explained
        and (renamed := _renamed_templates(part))
    ):
        ledger.note(f"{file} describes a model with other keys than {listed(renamed)}; check that it loads them.")


def _shown(name: str, value: Any) -> str:
    if value is ConfigEdit.REMOVED:
        return f"{name} is gone"
    return f"{name} is {value}" if len(str(value)) <= _LONGEST_VALUE_SHOWN else f"{name} is new"


def _renamed_templates(part: Part) -> list[str]:
    if part.tensors.keys() <= part.described.keys() or quantization_config(part.tensors):
        return []
    made = [key for key in part.tensors if part.sources.get(key, (key,)) not in ((key,), ())]
    known = set(fold_all(list(part.described)))
    return [template for template in dict.fromkeys(fold_all(made)) if template not in known]


def _follow_quantization(edit: ConfigEdit, part: Part, described: Checkpoint, *, is_dequantized: bool) -> None:
    packed = bind_quantized(part.tensors, {})
    if is_dequantized or (described.quantized and not packed):
        plain = plain_config(edit.values)
        for path, section in list(sections(edit.values)):
            for name in section.keys() - ConfigEdit(plain).section(path).keys():
                edit.remove((*path, name))
    elif Config(edit.values).quantization:
        were_packed = [
            key for key, sources in part.sources.items() if not described.quantized.keys().isdisjoint(sources)
        ]
        were_packed += [weight.plain_key for weight in described.quantized.values()]
        if not (unpacked := [key for key in dict.fromkeys(were_packed) if key in part.tensors and key not in packed]):
            return
        if settings := leaving_out(edit.values.get("quantization_config"), unpacked):
            edit.set(("quantization_config",), settings)
        else:
            edit.doubt(["quantization_config"], f"it still counts {listed(unpacked)} among the quantized weights")


def _follow_dtype(edit: ConfigEdit, part: Part) -> None:
    if not (dtype := _main_dtype(part.tensors)):
        return
    if part.kind.states_dtype and edit.values.keys().isdisjoint(_DTYPE_FIELDS) and dtype != _main_dtype(part.described):
        for name in _DTYPE_FIELDS:
            edit.set((name,), dtype)
    for path, section in list(sections(edit.values)):
        for name in _DTYPE_FIELDS:
            if name in section and (section[name] is None or section[name] in _LOADABLE_FLOATS):
                edit.set((*path, name), dtype)


def _main_dtype(tensors: Tensors) -> str | None:
    """The floating dtype that holds the most parameters."""
    counts: Counter[str] = Counter()
    for key, record in tensors.items():
        # The scales of a quantized model are no guide to the dtype that it computes in.
        if record.dtype in _LOADABLE_FLOATS and "scale" not in key.rpartition(".")[2]:
            counts[record.dtype] += record.numel
    return max(counts, key=counts.__getitem__, default=None)


def _doubt_lost_weights(edit: ConfigEdit, lost: list[str], tensors: Tensors) -> None:
    """A head that is gone has changed the class already, and a copy of a tied weight is not needed."""
    copies = left_out_copies(tensors)
    lost = [key for key in lost if not head.is_in_head(key) and key not in copies]
    if not lost:
        return
    switches = [name for name, value in edit.values.items() if "bias" in name and value is True]
    fields = switches if all(key.endswith(".bias") for key in lost) else []
    edit.doubt(fields, f"its model has {listed(dict.fromkeys(fold_all(lost)))}, which a loader would now make up")
