"""Checkpoints behind URLs, read by range requests."""

import os
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.files.location import LocalPath, Location


def locate_url(url: str) -> Location:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise CheckpointError(f"{url} is no valid URL ({error}). Check how it is written.") from error
    if parts.scheme == "file":
        host = "" if parts.netloc == "localhost" else parts.netloc
        is_share = os.name == "nt" and host and not host.endswith(":")
        return LocalPath(url2pathname(f"//{host}{parts.path}" if is_share else host + parts.path))
    if (parts.scheme == "hf" and parts.netloc != "buckets") or parts.hostname in ("huggingface.co", "hf.co"):
        from ckpt_widgets.formats.remote.hub import locate_on_hub

        return locate_on_hub(url)
    if parts.scheme in ("http", "https"):
        from ckpt_widgets.formats.remote.http_path import HttpPath

        return HttpPath(url)
    from ckpt_widgets.formats.remote.filesystem import locate_in_filesystem

    return locate_in_filesystem(url)
