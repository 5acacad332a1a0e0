"""Finding keys by text, glob or regular expression."""

import fnmatch
import re
import time
from collections.abc import Collection

import numpy as np
import regex

from ckpt_widgets.core.errors import CheckpointError

_TIME_LIMIT_SECONDS = 2.0
_KEYS_BETWEEN_CHECKS = 8
_MAX_REPEAT = 1000
_REGEX_SIGNS = regex.compile(r"[\\^$|(+{]")
_REPEATS = regex.compile(r"(?<!\\)\{(\d+)")


def match_keys(keys: Collection[str], query: str, mode: str = "auto") -> np.ndarray:
    """Which keys match, whatever the case.

    "text" needs every word of the query somewhere in the key, "glob" matches whole segments, and "regex" matches
    anywhere. "auto" takes text if any key holds it, and otherwise tells the two patterns by their signs.
    """
    query, texts = query.strip(), np.asarray(keys, object)
    if mode not in ("auto", "text", "glob", "regex"):
        raise CheckpointError(f'There is no search mode {mode!r}. Pick "auto", "text", "glob" or "regex".')
    if mode in ("auto", "text"):
        found = _match_words(texts, query.lower().split())
        if mode == "text" or found.any():
            return found
        if _is_slashed(query):
            return _match_pattern(texts, query[1:-1], query)
        if _REGEX_SIGNS.search(query):
            return _match_pattern(texts, query, query)
        if not any(sign in query for sign in "*?["):
            return found
        found = _match_glob(texts, query)
        # `attn.*bias` reads either way.
        return found if found.any() or ".*" not in query or query[0] in "*?" else _match_pattern(texts, query, query)
    if mode == "glob":
        return _match_glob(texts, query)
    found = _match_pattern(texts, query, query)
    # Slashes around a pattern only quote it, unless the keys have them too.
    return _match_pattern(texts, query[1:-1], query) if _is_slashed(query) and not found.any() else found


def _is_slashed(query: str) -> bool:
    return len(query) > 2 and query[0] == query[-1] == "/"


def _match_words(keys: np.ndarray, words: list[str]) -> np.ndarray:
    found = np.ones(len(keys), bool)
    for word in words:
        found[found] = [word in key.lower() for key in keys[found]]
    return found


def _match_glob(keys: np.ndarray, glob: str) -> np.ndarray:
    body = fnmatch.translate(glob)[:-2]  # without its end anchor
    start = "^" if glob.startswith("*") else "" if glob.startswith(".") else r"(?<![^./])"
    # fnmatch writes patterns that cannot run away, so they need no time limit.
    search = re.compile(start + body + ("" if glob.endswith(".") else r"(?![^./])"), re.IGNORECASE).search
    return np.array([bool(search(key)) for key in keys], bool)


def _match_pattern(keys: np.ndarray, pattern: str, query: str) -> np.ndarray:
    # The engine unrolls counted repeats as it compiles, where no time limit reaches.
    if np.prod([max(float(count), 1) for count in _REPEATS.findall(pattern)]) > _MAX_REPEAT:
        raise CheckpointError(f"The search {query!r} repeats more than {_MAX_REPEAT:,} times. Use + or *.")
    try:
        search = regex.compile(pattern, regex.IGNORECASE).search
    except (regex.error, RecursionError) as error:
        raise CheckpointError(f"{query!r} is not a valid pattern: {error}. Correct it, or search as text.") from error
    # Processor time, so that a busy machine does not stop a harmless search.
    allowed = _TIME_LIMIT_SECONDS * max(1, len(keys) / 25_000)
    deadline, found = time.thread_time() + allowed, np.zeros(len(keys), bool)
    try:
        for row, key in enumerate(keys):
            found[row] = bool(search(key, timeout=_TIME_LIMIT_SECONDS))
            if row % _KEYS_BETWEEN_CHECKS == 0 and time.thread_time() > deadline:
                raise TimeoutError
    except TimeoutError as error:
        raise CheckpointError(f"The search {query!r} took too long, and was stopped. Simplify it.") from error
    return found
