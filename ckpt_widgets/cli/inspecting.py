"""The commands that only read: info, ls, check, lora and diff."""

from argparse import Namespace
from dataclasses import asdict

from ckpt_widgets.analysis import diff as differences
from ckpt_widgets.analysis.findings import findings, summarize_findings
from ckpt_widgets.analysis.findings.moments import optimizers_beside
from ckpt_widgets.analysis.metadata import metadata_frame
from ckpt_widgets.analysis.search import match_keys
from ckpt_widgets.analysis.summary import breakdown, totals
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.checks import check_dimensions
from ckpt_widgets.cli.sources import problem_lines, rules_of, source_of
from ckpt_widgets.cli.terminal import FOUND, OK, Outcome, table
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.progress import progress_bar
from ckpt_widgets.core.scanning.scan import stats_frame
from ckpt_widgets.core.wording import counted, format_bytes, listed
from ckpt_widgets.lora import Layout, fit_adapter, read_adapter, scan_experts
from ckpt_widgets.model.problems import fatal_problems

_METADATA_ROWS = 40


def info(options: Namespace) -> Outcome:
    checkpoint = source_of(options)
    total, groups = totals(checkpoint.frame), {name: len(group) for name, group in checkpoint.groups.items()}
    parts = {by: breakdown(checkpoint.frame, by) for by in ("kind", "dtype")}
    lines = [checkpoint.name, f"{total.params:,} {total.unit} in {counted(total.tensors, 'tensor')}, "]
    lines[1] += format_bytes(total.nbytes) + (f"; {total.tied:,} tied, counted once" if total.tied else "")
    if total.masks:
        lines[1] += f"; {total.masks:,} of the {total.unit} are masks"
    if len(groups) > 1:
        named = (f"{name} ({'shown' if name == checkpoint.group else f'{count:,}'})" for name, count in groups.items())
        lines.append(f"groups: {', '.join(named)}")
    metadata = metadata_frame(checkpoint.meta)
    for frame in (*parts.values(), checkpoint.files, metadata.head(_METADATA_ROWS)):
        lines += ["", *table(frame)] if len(frame) else []
    if len(metadata) > _METADATA_ROWS:
        lines.append("(more metadata with --json)")
    if checkpoint.problems:
        lines += ["", *problem_lines(checkpoint)]
    facts = {"name": checkpoint.name, "group": checkpoint.group, **asdict(total), "groups": groups}
    facts |= {f"by_{by}": frame.to_dict("index") for by, frame in parts.items()}
    facts |= {"files": checkpoint.files.to_dict("records"), "meta": checkpoint.meta, "problems": checkpoint.problems}
    return Outcome(lines, facts)


def ls(options: Namespace) -> Outcome:
    checkpoint = source_of(options)
    rows = checkpoint.frame[match_keys(checkpoint.frame.index, options.pattern)]
    columns = ["shape", "dtype", "numel", "nbytes", "kind", "tied_to"]
    if options.stats:
        with progress_bar("scanning") as progress:
            stats = stats_frame({key: checkpoint.records[key] for key in rows.index}, progress=progress)
        rows, columns = rows.join(stats), ["shape", "dtype", *stats.columns]
    lines = table(rows[columns]) or ["No key matches."]
    return Outcome(lines + problem_lines(checkpoint), {"problems": checkpoint.problems}, rows)


def check(options: Namespace) -> Outcome:
    checkpoint = source_of(options)
    with progress_bar("scanning") as progress:
        found = findings(checkpoint, progress=progress)
    misfits = check_dimensions(checkpoint).query("not ok")[["tensors", "message"]]
    problems = list(checkpoint.problems)
    problems += [f"{key}: {text}".removeprefix(": ") for key, text in misfits.to_numpy()]
    is_broken = fatal_problems(checkpoint.records, checkpoint.contents) or checkpoint.files["error"].notna().any()
    has_errors = is_broken or (found["severity"] == "error").any()
    fails = has_errors or (options.strict and (found["alarm"].any() or problems))
    summary = summarize_findings(found)
    if problems:
        summary = f"{counted(len(problems), 'problem')} with the files or shapes. {summary}"
    scanned = {checkpoint.group, *(each.group for each in optimizers_beside(checkpoint))}
    if others := [name for name, tensors in checkpoint.contents.groups.items() if tensors and name not in scanned]:
        summary += f" Not scanned: {listed(others)}; --group picks one."
    lines = [*table(found[["severity", "key", "message"]]), *(f"problem: {each}" for each in problems), summary]
    return Outcome(lines, {"summary": summary, "problems": problems}, found, FOUND if fails else OK)


def lora(options: Namespace) -> Outcome:
    checkpoint, base = source_of(options), Checkpoint(options.base) if options.base else None
    layout = Layout(options.order, options.orientation, options.shared, options.experts)
    adapter = read_adapter(checkpoint, layout, base=base, scale=options.scale)
    with progress_bar("scanning") as progress:
        scan = scan_experts(adapter, progress=progress)
    fit = None if base is None else fit_adapter(adapter, base)
    notes = list(dict.fromkeys([*scan.notes, *(fit.notes if fit else [])]))
    shown = scan.frame if options.all else scan.frame[scan.frame["flag"] != ""]
    lines = table(shown[["module", "matrix", "expert", "flag", "nan", "inf", "zero", "norm"]])
    lines += [*problem_lines(checkpoint), *(f"{note.level}: {note.text}" for note in notes)]
    fails = any(note.level == "error" for note in notes) or (fit is not None and not fit.ok)
    facts = {"notes": [{"level": note.level, "text": note.text} for note in notes], "problems": checkpoint.problems}
    return Outcome(lines, facts, scan.frame, FOUND if fails else OK)


def diff(options: Namespace) -> Outcome:
    source, other, rules = source_of(options), Checkpoint(options.other), rules_of(options)
    converted = Converter(source, other, rules).checkpoint(missing="skip", unexpected="keep") if rules else source
    with progress_bar("comparing") as progress:
        frame = differences.diff(converted, other, progress=progress)
    differing, summary = frame[frame["status"] != "same"], differences.summarize_diff(frame)
    shown = (frame if options.all else differing)[["status", "max_abs", "rel_l2", "cosine", "relation", "amount"]]
    facts = {"summary": summary, "problems": source.problems + other.problems}
    return Outcome(
        [*table(shown), *problem_lines(source, other), summary], facts, frame, FOUND if len(differing) else OK
    )
