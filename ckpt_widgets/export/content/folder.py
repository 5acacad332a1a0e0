"""A folder that its library loads: the weights where it looks for them, a config that fits, and the other files."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.content import dequantized
from ckpt_widgets.export.content.companions import (
    Side,
    enter_files,
    gather,
    json_blob,
    note_leftovers,
    open_side,
    yield_to_own_files,
)
from ckpt_widgets.export.content.configs import Part, fit_config, report_config
from ckpt_widgets.export.content.payloads import plan_weights
from ckpt_widgets.export.destination import Destination
from ckpt_widgets.export.ledger import Ledger
from ckpt_widgets.export.request import Output, Request
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.folders import file_names
from ckpt_widgets.formats.folders.sidecars import read_json
from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE, CONFIG_FILE, Config
from ckpt_widgets.model.config_fit.edit import ConfigEdit
from ckpt_widgets.model.config_fit.head import untied_tensors
from ckpt_widgets.model.folders import PLAIN, diffusers, kind_of_folder, modules_of, peft
from ckpt_widgets.model.folders.kind import FolderKind
from ckpt_widgets.model.names.adapters import is_factor
from ckpt_widgets.model.quantization.plain import SETTINGS_FILES
from ckpt_widgets.model.quantization.writing.config import loading_limit, quantization_config


class FolderPlanner:
    def __init__(self, request: Request, destination: Destination, ledger: Ledger, *, is_dequantized: bool) -> None:
        self._request, self._destination, self._ledger = request, destination, ledger
        self._is_dequantized = is_dequantized
        self._output = Output()
        models = {"adapter": request.adapter, "target": request.target, "source": request.source}
        self._sides = {
            role: open_side(role, model, destination.folder, whole=request.whole and role == "source")
            for role, model in models.items()
            if model is not None
        }
        self._donor = next((self._sides[role] for role in ("target", "source") if self._has_config(role)), None)

    def plan(self, tensors: Tensors) -> Output:
        request, output, ledger = self._request, self._output, self._ledger
        if source := self._sides.get("source"):
            enter_files(source, ledger)
            if (place := source.folder.place) is not None and not place.shows_all_children():
                ledger.warn(
                    f"The server does not list {place}, so its tokenizer and other files were not found. Copy them "
                    "into the output, or download the folder and export that."
                )
        if self._donor is source and source is not None and request.target is not None:
            ledger.note("The target has no config, so the source's was carried; check that it fits.")
        tensors = dequantized.as_plain_model(tensors, request, ledger)
        if self._donor and {key.partition(".")[0] for key in tensors} <= {*self._donor.parts}:
            parts = self._plan_pipeline(self._donor, tensors)
        else:
            parts = [self._plan_model(tensors)]
        for part in parts:
            self._add_part(part, self._overrides(part))
        if not request.overwrite:
            yield_to_own_files(self._destination.folder, output, ledger)
        output.obsolete -= output.files.keys()
        self._check_company(is_pipeline=diffusers.INDEX_FILE in output.files, kind=parts[0].kind)
        note_leftovers(self._destination.folder, output, ledger)
        return output

    def _has_config(self, role: str) -> bool:
        return role in self._sides and self._sides[role].has_config

    def _plan_pipeline(self, donor: Side, tensors: Tensors) -> list[Part]:
        output, ledger = self._output, self._ledger
        gather([side for side in self._sides.values() if side.parts], output, ledger, is_pipeline=True)
        ledger.entries.carry(donor.parts)  # each part's metadata goes into its own files
        index, parts = ConfigEdit(donor.folder.json(diffusers.INDEX_FILE)), []
        for name in donor.parts:
            kind = kind_of_folder(donor.folder.subfolder(name))
            if kind is PLAIN and diffusers.is_own_part(donor.folder, name):
                kind = diffusers.MODEL
            if own := _inside(tensors, name):
                sources = {
                    key: tuple(each.removeprefix(f"{name}.") for each in origins)
                    for key, origins in _inside(self._sources(donor), name).items()
                }
                parts.append(Part(name, kind, own, _inside(donor.model.records, name), sources, self._part_meta(name)))
            elif _inside(donor.model.records, name):
                if name in index.values:
                    index.set((name,), [None, None])
                self._withdraw(
                    [file for file in output.files if file.startswith(f"{name}/")], "their part has no weights"
                )
                ledger.warn(
                    f"No tensor of the pipeline's {name} is left, so {diffusers.INDEX_FILE} no longer lists it."
                )
        names = {part.subfolder for part in parts}
        index.override({k: v for k, v in (self._request.config or {}).items() if k.partition(".")[0] not in names})
        self._store(diffusers.INDEX_FILE, index)
        return parts

    def _plan_model(self, tensors: Tensors) -> Part:
        source, donor = self._sides.get("source"), self._donor
        meta: Mapping[str, Any] = source.model.meta if source else {}
        described, sources = (donor.model.records, self._sources(donor)) if donor else ({}, {})
        if source and source.parts and (name := self._only_part(source)):
            meta = self._part_meta(name)
            self._ledger.entries.carry([name])
            self._sides["source"] = open_side("source", source.model, self._destination.folder, part=name)
            self._ledger.files.carry(f"{name}/{file}" for file in self._sides["source"].names)
            if donor is source:
                donor, described = self._sides["source"], _inside(described, name) or described
                sources = {key: tuple(each.removeprefix(f"{name}.") for each in sources[key]) for key in sources}
        elif donor and donor.parts:
            self._ledger.warn(
                f"The keys do not all start with a part of the pipeline ({listed(donor.parts, 20)}), so the folder "
                "holds plain weights, and is no pipeline."
            )
            donor = None
        elif donor and donor.model.group not in donor.model.contents.groups:
            self._ledger.warn(
                f"The config describes all of {donor.model.name}, and only {donor.model.group} was exported."
            )
        elif donor is None and not self._request.config:
            self._ledger.note("The source has no config, so no library can build the model from this folder alone.")
        gather([side for side in self._sides.values() if not side.parts], self._output, self._ledger, is_pipeline=False)
        home = donor.home if donor else ""
        kind = self._kind(home, tensors, donor)
        if donor and donor.role == "source" and kind is not PLAIN:
            in_side_files = self._carry_side_files(tensors, donor)
            tensors = {key: record for key, record in tensors.items() if key not in in_side_files}
            described = {key: record for key, record in described.items() if key not in in_side_files}
        if donor and (modules := sorted(modules_of(donor.folder) - {home})):
            copied = [name for name in self._output.files if name.partition("/")[0] in modules]
            if weights := list(filter(file_names.promises_weights, copied)):
                self._ledger.note(f"Copied as they are, with no rule or cast: {listed(weights, 20)}.")
        return Part(home, kind, tensors, described, sources, meta)

    def _sources(self, donor: Side) -> Mapping[str, tuple[str, ...]]:
        if donor.role == "target":
            return {key: (key,) for key in self._request.tensors}
        return self._request.sources

    def _only_part(self, pipeline: Side) -> str:
        """The part that all the tensors come from, if there is one."""
        if pipeline.model.group in pipeline.parts:
            return pipeline.model.group
        origins = {source.partition(".")[0] for sources in self._request.sources.values() for source in sources}
        return origins.pop() if len(origins) == 1 and origins <= {*pipeline.parts} else ""

    def _part_meta(self, name: str) -> Mapping[str, Any]:
        meta = self._request.source.meta.get(name) if self._request.source else None
        return {entry: value for entry, value in meta.items() if entry != "config"} if isinstance(meta, dict) else {}

    def _kind(self, home: str, tensors: Tensors, donor: Side | None) -> FolderKind:
        files = self._output.files
        if ADAPTER_CONFIG_FILE in files and CONFIG_FILE in files and not peft.is_saved_adapter(tensors):
            self._withdraw([ADAPTER_CONFIG_FILE], "they would make from_pretrained look for an adapter")
            if any(map(is_factor, tensors)):
                self._ledger.warn(
                    "These are a live PEFT model's keys, which neither transformers nor PEFT loads from a folder. "
                    "Export the base with adapter= to merge them, or cw.Adapter(model) for the adapter alone."
                )
        if donor is None:
            return PLAIN
        folder = donor.folder.subfolder(home) if home else donor.folder
        return kind_of_folder(folder if home or ADAPTER_CONFIG_FILE in files else folder.without(ADAPTER_CONFIG_FILE))

    def _carry_side_files(self, tensors: Tensors, source: Side) -> set[str]:
        """A file beside the model's own, such as another head, is loaded by its name. So it stays a file."""
        files = {} if source.model.contents.made_of else source.listing.weights  # a lazy source is not as its files
        side = {name: file for name, file in files.items() if not file_names.is_whole_model(file.name)}
        changed = set(self._request.conversion.transformed if self._request.conversion else ())
        carried: set[str] = set()
        for name, file in side.items() if len(side) < len(files) else ():
            keys = {
                key for key, record in source.model.records.items() if record.blob and record.blob.name == str(file)
            }
            if keys and keys <= tensors.keys() and keys.isdisjoint(changed) and self._request.adapter is None:
                self._output.files[name] = file.blob()
                carried |= keys
                self._ledger.note(f"{name} was copied as it is, and its tensors are not in the model's own file.")
        return carried

    def _overrides(self, part: Part) -> Mapping[str, Any]:
        fields = self._request.config or {}
        if diffusers.INDEX_FILE not in self._output.files:
            return fields
        whole = fields.get(part.subfolder)
        return {**(whole if isinstance(whole, Mapping) else {}), **_inside(fields, part.subfolder)}

    def _add_part(self, part: Part, overrides: Mapping[str, Any]) -> None:
        request, ledger, name = self._request, self._ledger, part.file(part.kind.config_file)
        edit = ConfigEdit(self._read_config(name))
        fitted = fit_config(part, edit, request, is_dequantized=self._is_dequantized)
        if unused := [key for key in part.tensors if key not in fitted.tensors]:
            origins = (source for key in unused for source in request.sources.get(key, ()))
            ledger.tensors.leave(origins, f"{edit.values['architectures'][0]} has another head")
        edit.override(overrides)
        if overrides.get("tie_word_embeddings") is False:
            fitted = replace(fitted, tensors=untied_tensors(fitted.tensors, edit.values))
        report_config(fitted, edit, ledger, is_merge=request.adapter is not None)
        self._store(name, edit)
        generation = part.file("generation_config.json")
        if "decoder_layers" in edit.changed and self._read_config(generation).get("alignment_heads"):
            ledger.warn(f"alignment_heads in {generation} names layers by number, and those have changed. Edit it.")
        if request.has_ops and quantization_config(part.tensors):
            unsaid = f"There is no {name} to say how the weights were quantized, so transformers cannot load them."
            if problem := loading_limit(part.tensors, Config(edit.values)) if edit.values else unsaid:
                ledger.warn(problem)
        if self._is_dequantized or request.adapter is not None:
            settings = [part.file(file) for file in SETTINGS_FILES]
            self._withdraw(settings, "no weight is quantized any more")
        if request.max_shard_size is not None and not part.kind.loads_shards:
            ledger.note(f"{part.kind.library} loads no shards, so the weights are in one file.")
            request = replace(request, max_shard_size=None)
        destination = self._destination.named(part.kind.stem, part.subfolder)
        self._output.weights.append(plan_weights(fitted.tensors, part.meta, request, destination, ledger))

    def _read_config(self, name: str) -> dict[str, Any]:
        if name not in self._output.files:
            return {}
        try:
            return read_json(self._output.files[name])
        except CheckpointError as error:
            if self._request.config:
                raise
            self._ledger.warn(f"{name} was copied without being fitted to the weights: {error}")
            return {}

    def _store(self, name: str, edit: ConfigEdit) -> None:
        """A config that did not change keeps its bytes."""
        output = self._output
        old: Blob | None = output.files.get(name)
        if (edit.values or edit.changed) and (old is None or json.dumps(edit.values) != json.dumps(read_json(old))):
            output.files[name] = json_blob(edit.values)
        output.derived[name] = set(edit.changed)
        if old is not None and old.name:
            output.rewritten[name] = old.name

    def _withdraw(self, names: list[str], reason: str) -> None:
        for name in names:
            if self._output.files.pop(name, None) is not None:
                self._ledger.files.leave([name], reason)
                self._output.obsolete.add(name)

    def _check_company(self, *, is_pipeline: bool, kind: FolderKind) -> None:
        """Refuse a folder in which a loader would not get the new weights."""
        folder = self._destination.folder
        way_out = f"Choose another folder, or export to {folder / 'NAME.safetensors'} to keep both."
        if kind is not peft.ADAPTER and (folder / ADAPTER_CONFIG_FILE).exists():
            raise CheckpointError(
                f"{folder} holds an adapter, which from_pretrained would apply on top of the new weights. {way_out}"
            )
        if not is_pipeline and (folder / diffusers.INDEX_FILE).exists():
            raise CheckpointError(f"{folder} holds a pipeline, which would go on loading its own weights. {way_out}")


def _inside(by_key: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The entries under a part's name, without it."""
    return {key[len(name) + 1 :]: value for key, value in by_key.items() if key.startswith(f"{name}.")}
