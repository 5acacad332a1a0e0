"""What could come next in a half-typed rule: segments of the real keys, or an op."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain, islice, repeat

from ckpt_widgets.core.wording import counted
from ckpt_widgets.model.templates import fold_digits
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.rules import Capture, Name, number_captures, print_name
from ckpt_widgets.rules.ops import USAGE

_MAX_OPTIONS = 60
_MAX_CAPTURES = 8
_QUOTED = re.compile(r'"(?:\\.|[^"\\])*"')
_NUMBER_CAPTURE = re.compile(r"\{([A-Za-z_]\w*)\}")
_LAST_WORD = re.compile(r"[^\s.,{}|^>→\"]*$")


@dataclass(frozen=True)
class Completion:
    label: str
    detail: str
    info: str = ""


def completions(plan: Plan, typed: str) -> tuple[str, list[Completion]]:
    """The word being typed, and what could replace it.

    `typed` is the line up to the cursor, and `plan` is that of the lines above: a rule sees the keys as they left them.
    """
    word = _LAST_WORD.search(typed)[0]  # type: ignore[index]
    before = typed[: len(typed) - len(word)]
    bare = _QUOTED.sub("_", before).strip()
    if re.search(r"(^|\s)#", typed) or '"' in bare or (bare.startswith("/") and "|" not in bare):
        return word, []
    if "|" in bare:
        names = [name for name in USAGE if name.startswith(word)] if bare.endswith("|") else []
        return word, [Completion(name, USAGE[name][0].removeprefix(name).strip(), USAGE[name][1]) for name in names]
    pattern, arrow, template = before.replace("→", "->").partition("->")
    run = (template if arrow else pattern).strip()
    in_use = _NUMBER_CAPTURE.findall(run)
    unused = (capture.name for capture in islice(number_captures(), _MAX_CAPTURES))
    free = [name for name in (_NUMBER_CAPTURE.findall(pattern) if arrow else unused) if name not in in_use]
    templates = _templates(plan, of_target=bool(arrow) and plan.target is not None)
    return word, _continuations(templates, run, word, free)


def _templates(plan: Plan, *, of_target: bool) -> dict[str, tuple[bool, int]]:
    """For each template, whether it is still unmatched and how many keys it has."""
    absent = ("dropped", "unexpected") if of_target else ("dropped", "missing")
    templates: dict[str, tuple[bool, int]] = {}
    for row in plan.folded:
        if row.status not in absent:
            is_open, count = templates.get(template := row.family, (False, 0))
            templates[template] = is_open or row.status in ("missing", "unexpected"), count + row.count
    return templates


def _continuations(templates: dict[str, tuple[bool, int]], run: str, word: str, free: list[str]) -> list[Completion]:
    *done, opening = run.removeprefix("^").split(".")
    counts: Counter[tuple[str, ...]] = Counter()
    unmatched = set()
    for template, (is_open, count) in templates.items():
        segments = template.split(".")
        for at in range(len(done), len(done) + 1 if run.startswith("^") else len(segments)):
            if at >= len(segments) or not all(map(_fits, done, segments[at - len(done) : at])):
                continue
            if word.lower() not in segments[at].lower() or (segments[at] == "#" and (opening or not done)):
                continue
            # Inside a brace list, one segment is all that can go.
            ends = {at + 1} if opening else {at + 1, max(len(segments) - 1, at + 1), len(segments)}
            for end in (end for end in ends if end == at + 1 or "".join(segments[at:end]).count("#") <= len(free)):
                counts[rest := tuple(segments[at:end])] += count
                unmatched.update([rest] if is_open else [])
    ranked = sorted(counts, key=lambda rest: (not rest[0].startswith(word), rest not in unmatched, len(rest), rest))
    return [Completion(_written(rest, free), counted(counts[rest], "key")) for rest in ranked[:_MAX_OPTIONS]]


def _fits(typed: str, segment: str) -> bool:
    return (
        "{" in typed or typed.strip('"') == segment or ("#" in segment and fold_digits(typed) == fold_digits(segment))
    )


def _written(segments: tuple[str, ...], free: list[str]) -> str:
    return print_name(Name.numbered(".".join(segments), chain(map(Capture, free), repeat("0"))))
