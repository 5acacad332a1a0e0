"""Repositories on the Hugging Face Hub, under its client's token, revision, endpoint and cache settings."""

import posixpath
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.files.location import FileBlob, LocalPath, Location
from ckpt_widgets.formats.remote.http import HttpBlob, gated
from ckpt_widgets.formats.remote.ranged import PassingFault, with_retries

_KIND = r"(?:(?P<kind>model|dataset|space)s/)?"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_HF_URL = re.compile(rf"hf://{_KIND}(?P<repo>[^/@]+(?:/[^/@]+)?)(?:@{_REVISION})?(?:/(?P<path>.*))?")
_WEB_PATH = re.compile(rf"/{_KIND}(?P<repo>[^/]+(?:/[^/]+)??)(?:/(?:resolve|blob|tree)/{_REVISION}(?:/(?P<path>.*))?)?")


@dataclass(frozen=True)
class _Snapshot:
    """A repository at one commit, so that a push cannot mix old shards with new."""

    name: str
    repo: str
    kind: str
    commit: str
    sizes: dict[str, int]


def locate_on_hub(url: str) -> Location:
    is_web = not url.startswith("hf:")
    match = _WEB_PATH.fullmatch(urlsplit(url).path.rstrip("/")) if is_web else _HF_URL.fullmatch(url.rstrip("/"))
    if match is None:
        raise CheckpointError(f"{url} names no repository. Write hf://owner/name, then @revision and /file if need be.")
    repo, kind, revision = match["repo"], match["kind"] or "model", unquote(match["revision"] or "") or None
    path = unquote(match["path"] or "") if is_web else match["path"] or ""
    name = f"hf://{'' if kind == 'model' else kind + 's/'}{repo}{f'@{revision}' if revision else ''}"

    def ask() -> Location:
        try:
            return HubPath(_list_repository(name, repo, kind, revision), path)
        except (PassingFault, errors.OfflineModeIsEnabled) as error:
            if cached := _cached_snapshot(repo, kind, revision):
                return cached.child(path)
            if isinstance(error, PassingFault):
                raise
            raise CheckpointError(f"{name} is not in the cache, and HF_HUB_OFFLINE is set. Unset it.") from error

    return with_retries(name, ask)


def _list_repository(name: str, repo: str, kind: str, revision: str | None) -> _Snapshot:
    api = hub.HfApi()
    try:
        commit = api.repo_info(repo, repo_type=kind, revision=revision).sha
        entries = api.list_repo_tree(repo, repo_type=kind, revision=commit, recursive=True)
        return _Snapshot(name, repo, kind, commit, {each.path: each.size for each in entries if hasattr(each, "size")})
    except errors.GatedRepoError as error:
        raise gated(name) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{name} was not found: {repo} has no revision {revision}. Check its name.") from error
    except errors.HFValidationError as error:
        raise CheckpointError(f"{name} is no valid repository name. Write hf://owner/name.") from error
    except errors.OfflineModeIsEnabled:
        raise
    except Exception as error:  # the client's transport, and so its exceptions, changes between releases
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        if status is None or status in (408, 429) or status >= 500:
            cause = f"the Hub did not answer ({status or type(error).__name__})"
            raise PassingFault(cause, getattr(response, "headers", None)) from error
        raise CheckpointError(
            f"{name} was not found on the Hub, or is private ({status}). "
            "Check its name, and sign in with `hf auth login` or set HF_TOKEN."
        ) from error


def _cached_snapshot(repo: str, kind: str, revision: str | None) -> Location | None:
    # Not snapshot_download(local_files_only=True): it refuses a snapshot that holds only the files once needed.
    cache = LocalPath(hub.constants.HF_HUB_CACHE).child("--".join([f"{kind}s", *repo.split("/")]))
    commit, ref = revision or "main", cache.child(f"refs/{revision or 'main'}")
    if ref.is_file():
        with open(str(ref)) as file:
            commit = file.read().strip()
    snapshot = cache.child(f"snapshots/{commit}")
    return snapshot if snapshot.is_folder() else None


class HubPath(Location):
    is_remote = True

    def __init__(self, snapshot: _Snapshot, path: str) -> None:
        self._snapshot, self._path = snapshot, path
        self._prefix = f"{path}/" if path else ""
        self.name = posixpath.basename(path or snapshot.repo)

    def __str__(self) -> str:
        return f"{self._snapshot.name}/{self._path}".rstrip("/")

    @property
    def parent(self) -> Location:
        return HubPath(self._snapshot, posixpath.dirname(self._path))

    def child(self, relative: str) -> Location:
        return HubPath(self._snapshot, self._prefix + relative)

    def is_file(self) -> bool:
        return self._path in self._snapshot.sizes

    def is_folder(self) -> bool:
        return not self.is_file() and any(path.startswith(self._prefix) for path in self._snapshot.sizes)

    def children(self) -> list[Location]:
        inside = (path.removeprefix(self._prefix) for path in self._snapshot.sizes if path.startswith(self._prefix))
        return [self.child(name) for name in {path.partition("/")[0] for path in inside}]

    def size(self) -> int:
        return self._snapshot.sizes.get(self._path, 0)

    def blob(self) -> Blob:
        repo, where = self._snapshot.repo, {"repo_type": self._snapshot.kind, "revision": self._snapshot.commit}
        if isinstance(cached := hub.try_to_load_from_cache(repo, self._path, **where), str):
            return FileBlob(cached)
        return HttpBlob(hub.hf_hub_url(repo, self._path, **where), str(self), build_hf_headers)
