"""Keras' sharded weights: `model.weights.json`, which lists the HDF5 files that hold each layer's variables."""

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, FileEntry
from ckpt_widgets.formats.files.location import Location, damaged
from ckpt_widgets.formats.files.neighbours import neighbour
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.folders import file_names
from ckpt_widgets.formats.folders.sidecars import read_json
from ckpt_widgets.formats.readers import hdf5

_SUFFIX = ".weights.json"


def sniff(file: Probe) -> bool:
    return file.location.name.endswith(_SUFFIX)


def index(file: Probe) -> Contents:
    whole = Contents({MAIN_GROUP: {}})
    for name in _shard_names(file):
        if not (place := neighbour(file.location, name)).is_file():
            raise CheckpointError(
                f"{file.name} names the shard {name}, which is missing. Download the whole set again."
            )
        shard = Probe(place)
        part = hdf5.index(shard)
        for group, tensors in part.groups.items():
            if not whole.groups.setdefault(group, {}).keys().isdisjoint(tensors):
                raise damaged(file.name, f"its shard {name} repeats variables of another")
            whole.groups[group] |= tensors
        whole.problems += part.problems
        whole.files.append(FileEntry(name, "hdf5", shard.blob.size, len(part.weights)))
        whole.stamps.append(shard.blob.stamp)
    return whole


def _shard_names(file: Probe) -> list[str]:
    weight_map = read_json(file.blob).get("weight_map")
    homes = weight_map.values() if isinstance(weight_map, dict) else ()
    names = [name for home in homes for name in (home if isinstance(home, list) else [home])]
    if not names or not all(isinstance(name, str) for name in names):
        raise damaged(file.name, "it has no weight_map of layers to files")
    return sorted(set(names), key=natural_order)


def sniff_folder(folder: Location) -> bool:
    return _only_index(folder) is not None


def index_folder(folder: Location) -> Contents:
    return index(Probe(_only_index(folder) or folder))


def _only_index(folder: Location) -> Location | None:
    """The folder's index, if it has one and no weights but that one's shards."""
    names = [entry.name for entry in folder.children()]
    indexes = [name for name in names if name.endswith(_SUFFIX)]
    if len(indexes) != 1:
        return None
    stem = indexes[0].removesuffix(_SUFFIX)
    others = [name for name in names if file_names.promises_weights(name) and not name.startswith(f"{stem}_")]
    return None if others else folder.child(indexes[0])
