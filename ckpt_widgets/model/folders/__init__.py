"""The kinds of folder that libraries load. A new one is a `FolderKind` and one row here."""

from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.files.tar_folder import is_tar, tar_folder
from ckpt_widgets.formats.opening import locate
from ckpt_widgets.model.config import Model
from ckpt_widgets.model.folders import diffusers, mistral, peft, sentence_transformers, timm, transformers
from ckpt_widgets.model.folders.kind import FolderKind, ModelFolder

PLAIN = FolderKind("", lambda folder: True)
# The first that recognizes a folder names its weights.
KINDS = [
    peft.ADAPTER,
    diffusers.MODEL,
    timm.MODEL,
    timm.OPEN_CLIP,
    transformers.MODEL,
    sentence_transformers.MODEL,
    mistral.MODEL,
    diffusers.PIPELINE,
    PLAIN,
]


def kind_of_folder(folder: ModelFolder) -> FolderKind:
    return next(kind for kind in KINDS if kind.recognizes(folder))


def modules_of(folder: ModelFolder) -> set[str]:
    """The subfolders that any of its libraries needs whole."""
    return {name for kind in KINDS if kind.recognizes(folder) for name in kind.modules(folder)}


def folder_of(model: Model) -> tuple[ModelFolder, str]:
    """The folder that a model's library would be given, and the subfolder of it that holds the open weights, if any."""
    contents = model.contents
    if contents.folder is None:
        # A pipeline is opened from its parts' subfolders, and has no config of its own.
        if any("/" in entry.file for entry in contents.files) and (place := _as_folder(locate(contents.name))):
            pipeline = ModelFolder(place)
            if diffusers.PIPELINE.recognizes(pipeline):
                return pipeline, ""
    elif str(contents.folder.parent) == contents.name:
        above = ModelFolder(contents.folder.parent)
        if contents.folder.name in modules_of(above):
            return above, contents.folder.name
    return ModelFolder(contents.folder, contents.sidecars), ""


def _as_folder(place: Location) -> Location | None:
    if place.is_folder():
        return place
    return tar_folder(place) if place.is_file() and is_tar(place.blob()) else None
