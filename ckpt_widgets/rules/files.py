"""Rule text from a string or a file, however it was saved."""

import codecs
import os
import re
from pathlib import Path

from ckpt_widgets.core.errors import CheckpointError

MAX_RULE_BYTES = 10_000_000
_LINE_END = re.compile(r"\r\n?")
_INVISIBLE = re.compile("(?m)^[\ufeff\u200b]+|[\u200b\x1a]+$")  # left by joined files, web pages and old editors
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_rules(rules: str | os.PathLike[str] | None) -> str:
    """The text of rules given as text or as a path, with plain line ends."""
    if isinstance(rules, os.PathLike):
        text = _read_file(Path(rules))
    elif isinstance(rules, str | None):
        text = rules or ""
        if re.fullmatch(r"(?i)(?!.*(?:->|→|\||(?<!\S)#)).*\.rules", text.strip()):
            raise CheckpointError(
                f"rules={text!r} looks like a file name, but a string is taken as rule text. "
                f"Pass a path: rules=pathlib.Path({text.strip()!r})."
            )
    else:
        raise CheckpointError(f"rules must be text or a pathlib.Path, not {type(rules).__name__}. Write a rule a line.")
    return _INVISIBLE.sub("", _LINE_END.sub("\n", text))


def _read_file(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_RULE_BYTES + 1)
    except OSError as error:
        raise CheckpointError(f"The rule file {path} cannot be read: {error.strerror}. Check the path.") from error
    if len(data) > MAX_RULE_BYTES:
        raise CheckpointError(f"{path} is no rule file: it has more than {MAX_RULE_BYTES:,} bytes. Check the path.")
    encoding = next((name for mark, name in _BOMS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise CheckpointError(f"{path} is no rule file: it is not text. Check the path, or save it as UTF-8.")
    return text
