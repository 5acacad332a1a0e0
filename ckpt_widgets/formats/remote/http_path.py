"""Files and folders behind http:// and https:// URLs."""

import posixpath
import re
from html import unescape
from itertools import compress
from urllib.parse import quote, unquote, urlsplit

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.threads import Threads
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.folders import file_names
from ckpt_widgets.formats.remote.http import CONNECTIONS, LARGEST_PAGE_BYTES, AbsentError, DeniedError, HttpBlob

_LINK = re.compile(r"""href=["']?([^"'?#\s>]+)""", re.IGNORECASE)
# HTTP cannot list a folder. Where the server shows no listing, the first of these that exists is its content.
_USUAL_FILES = [
    f"{stem}{index}"
    for stem in (
        *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
        *("pytorch_model.bin", "adapter_model.bin"),
    )
    for index in (".index.json", "")
]


class HttpPath(Location):
    """`answers` is shared along a family of paths, so that each URL is asked about once."""

    is_remote = True

    def __init__(self, url: str, answers: dict[str, HttpBlob | CheckpointError] | None = None) -> None:
        self._parts = urlsplit(url)
        self._is_typed = answers is None
        self._is_linked = False  # as a subfolder, in its parent's listing
        self._answers = {} if answers is None else answers
        self.name = unquote(posixpath.basename(self._parts.path.rstrip("/")))

    def __str__(self) -> str:
        """Without a password or a signed query, which must not end up in a saved notebook."""
        parts = self._parts
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{unquote(parts.path).rstrip('/')}"

    def _at(self, path: str) -> "HttpPath":
        return HttpPath(self._parts._replace(path=path).geturl(), self._answers)

    @property
    def parent(self) -> Location:
        return self._at(posixpath.dirname(self._parts.path.rstrip("/")).rstrip("/") + "/")

    def child(self, relative: str) -> "HttpPath":
        return self._at(f"{self._parts.path.rstrip('/')}/{quote(relative)}")

    def blob(self) -> Blob:
        answer = self._ask()
        if isinstance(answer, CheckpointError):
            raise answer
        return answer

    def _ask(self) -> HttpBlob | CheckpointError:
        url = self._parts.geturl()
        if url not in self._answers:
            try:
                self._answers[url] = HttpBlob(url, str(self))
            except (AbsentError, DeniedError) as error:
                self._answers[url] = error
        return self._answers[url]

    def is_file(self) -> bool:
        answer = self._ask()
        if isinstance(answer, DeniedError) and self._is_typed:  # of a guessed neighbour, object stores say 403 for 404
            raise answer
        return isinstance(answer, HttpBlob)

    def is_folder(self) -> bool:
        if not self._is_typed:
            return self._parts.path.endswith("/")
        if file_names.promises_weights(self.name) or self.name.endswith(".json"):
            return False
        return (self._page() is not None or not isinstance(self._ask(), HttpBlob)) and bool(self.children())

    def _page(self) -> str | None:
        answer = self._ask()
        if not isinstance(answer, HttpBlob) or not answer.start_bytes.lstrip().startswith(b"<"):
            return None
        with answer.open() as reader:
            return reader.read(0, min(answer.size, LARGEST_PAGE_BYTES)).decode(errors="replace")

    def _listed(self) -> list[str]:
        """The names in the server's listing, if it shows one. That of a subfolder ends in a slash."""
        links = [unquote(unescape(link)).removeprefix("./") for link in _LINK.findall(self._page() or "")]
        names = [name for name in dict.fromkeys(links) if not re.search(r"/.|[\\:]", name) and name.strip("./")]
        is_a_model = "model_index.json" in names or any(map(file_names.promises_weights, names))
        return names if is_a_model or self._is_linked else []

    def shows_all_children(self) -> bool:
        return bool(self._listed())

    def children(self) -> list[Location]:
        if (names := self._listed()) or self._is_linked:
            children = [self.child(name) for name in names]
            for name, child in zip(names, children, strict=True):
                child._is_linked = name.endswith("/")
            return list(children)
        guesses = [self.child(name) for name in _USUAL_FILES]
        with Threads(CONNECTIONS) as pool:
            found = list(compress(guesses, pool.map(HttpPath.is_file, guesses)))
        # Some servers answer any path with a page.
        return next(([guess] for guess in found if guess._page() is None), [])
