"""One file for a model of torch and Paddle parts: a pickle of `{"paddle": a saved dict, "torch": a torch file}`."""

from ckpt_widgets.formats.contents import MAIN_GROUP, Contents
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.windows import Latin1Text, Window
from ckpt_widgets.formats.readers import plain_pickle
from ckpt_widgets.formats.readers.paddle import PaddleArrays
from ckpt_widgets.formats.readers.torch.embedded import as_blob, load_embedded
from ckpt_widgets.formats.tree import TreeWalker


def sniff(file: Probe) -> bool:
    root = plain_pickle.unpickled(file).root if plain_pickle.sniff(file) else None
    if not isinstance(root, dict) or root.keys() != {"paddle", "torch"}:
        return False
    return isinstance(root["paddle"], dict) and isinstance(root["torch"], Window | Latin1Text | bytes)


def index(file: Probe) -> Contents:
    loader, root = plain_pickle.unpickled(file)
    blob = as_blob(root["torch"], file.blob)
    arrays = PaddleArrays(loader, file.name)
    parts = {
        "paddle": (arrays.apply_tables(root["paddle"]), arrays.recognize),
        "torch": (load_embedded(blob, loader), loader.recognize),
    }
    contents = Contents({MAIN_GROUP: {}})
    for saved, recognize in (parts[name] for name in root):
        walker = TreeWalker(file.name, recognize)
        rest = walker.flatten(saved, into=contents.weights)[1]
        contents.meta |= rest if isinstance(rest, dict) else {}
        contents.problems += walker.problems
    contents.problems += loader.problems(file.name)
    return contents
