"""The commands and their flags."""

from argparse import ArgumentParser
from pathlib import Path

from ckpt_widgets.core.version import __version__

_SOURCE = "a checkpoint file, folder, index.json or URL"
_EXIT_CODES = "exit codes: 0 all is well, 1 a fault or a difference was found, 2 the command could not run"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("ckpt-widgets", description="Inspect, check and convert checkpoints.", epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, module: str, summary: str, *outputs: str) -> ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES, allow_abbrev=False)
        command.set_defaults(module=module, json=False, csv=False)
        if name == "view":
            command.add_argument("source", nargs="?", help=f"{_SOURCE}; without it, a picker on the current folder")
        else:
            command.add_argument("source", help=_SOURCE)
        command.add_argument("--group", help="a tensor collection other than the weights, such as ema")
        if name != "timeline":
            command.add_argument("--join", type=int, metavar="AXIS", help="join a folder's rank pieces along this axis")
        choice = command.add_mutually_exclusive_group() if outputs else command
        for output in outputs:
            choice.add_argument(f"--{output}", action="store_true", help=f"print {output.upper()}")
        return command

    add("info", "inspecting", "totals, files, groups and metadata", "json")

    ls = add("ls", "inspecting", "list the tensors", "json", "csv")
    ls.add_argument("pattern", nargs="?", default="", help="only keys that match this text, glob or regex")
    ls.add_argument("--stats", action="store_true", help="read the values, and add their statistics")

    check = add("check", "inspecting", "scan for NaN, infinity, dead weights and unreadable files", "json", "csv")
    check.add_argument("--strict", action="store_true", help="fail on warnings too")

    lora = add("lora", "inspecting", "check an adapter or a model's experts", "json", "csv")
    lora.add_argument("--base", help="also check that the adapter fits this model")
    lora.add_argument("--scale", type=float, help="in place of alpha / rank")
    lora.add_argument("--experts", type=int, help="how many experts a fused adapter has")
    for name in ("order", "orientation", "shared"):
        lora.add_argument(f"--{name}", default="auto", help=f"as {name}= of lora_experts")
    lora.add_argument("--all", action="store_true", help="list healthy experts too")

    diff = add("diff", "inspecting", "compare two checkpoints by value", "json", "csv")
    diff.add_argument("other", help="the checkpoint to compare with")
    diff.add_argument("--all", action="store_true", help="list equal tensors too")
    _add_rules(diff)

    timeline = add("timeline", "timeline", "find where a folder of training steps went wrong", "json", "csv")
    timeline.add_argument("--all", action="store_true", help="list sound rows too")

    suggest = add("suggest", "converting", "write rules that map the source onto a target", "json")
    suggest.add_argument("target", help=_SOURCE)
    suggest.add_argument("-o", "--output", type=Path, help="save the rules to this file")
    _add_rules(suggest)

    convert = add("convert", "converting", "apply rules and export", "json")
    convert.add_argument("destination", help="a file, whose suffix tells the format, or a folder")
    convert.add_argument("--target", help="the model whose keys and shapes the result must have")
    _add_rules(convert)
    convert.add_argument("--missing", choices=["skip", "target"], help="allow target keys that nothing fills")
    convert.add_argument("--unexpected", choices=["drop", "keep"], help="allow keys that the target lacks")
    convert.add_argument("--dtype", help='cast floating tensors to this dtype, or to "target"')
    convert.add_argument("--max-shard-size", metavar="SIZE", help="such as 5GB")
    convert.add_argument("--config", action="append", default=[], metavar="FIELD=VALUE", help="set it in config.json")
    convert.add_argument("--whole", action="store_true", help="write the whole training checkpoint, in its nesting")
    convert.add_argument("--format", help="in place of the one that the suffix tells")
    convert.add_argument("--adapter", help="a LoRA adapter to merge in")
    convert.add_argument("--adapter-scale", type=float, help="in place of alpha / rank")
    convert.add_argument("--adapter-untie", action="store_true", help="change an adapted head and not its embedding")
    convert.add_argument("--dry-run", action="store_true", help="print the plan, and write nothing")

    combine = add("combine", "converting", "write the weighted sum of checkpoints; by default their mean", "json")
    combine.add_argument("others", nargs="+", metavar="source", help="the other checkpoints")
    combine.add_argument("-o", "--output", required=True, help="a file, whose suffix tells the format, or a folder")
    combine.add_argument("--weights", type=float, nargs="+", help="one for each checkpoint, as in 1 1 -1")
    combine.add_argument("--dtype", help="cast floating tensors to this dtype")
    combine.add_argument("--max-shard-size", metavar="SIZE", help="such as 5GB")

    adapter = add("adapter", "adapters", "convert, repair, combine, port or resize a LoRA adapter", "json")
    adapter.add_argument("--scale", type=float, help="in place of alpha / rank")
    adapter.add_argument("--without-experts", type=int, nargs="+", metavar="N", help="zero these experts")
    adapter.add_argument("--without-modules", nargs="+", metavar="NAME", help="zero these modules")
    adapter.add_argument("--add", nargs="+", metavar="ADAPTER", help="combine it with these; by default into the mean")
    adapter.add_argument("--weights", type=float, nargs="+", help="one for each adapter, the source's first")
    adapter.add_argument("--base", help="its base, to resolve kohya's names or to follow rules")
    adapter.add_argument("--target", help="the model that the rules map the base onto")
    _add_rules(adapter)
    adapter.add_argument("--rank", type=int, help="resize it to this rank")

    extract = add("extract", "adapters", "write the LoRA adapter that takes a base nearest to a tuned model", "json")
    extract.add_argument("tuned", help="the source after training")
    extract.add_argument("--rank", type=int, required=True)
    for command in (adapter, extract):
        command.add_argument("destination", help="a folder, or a .safetensors file")
        styles = ["peft", "diffusers", "kohya", "own"]
        command.add_argument("--style", choices=styles, default="peft", help="peft by default; own keeps its keys")

    view = add("view", "viewing", "open the explorer in a browser")
    view.add_argument("--target", help="a model to map the keys onto")
    _add_rules(view)
    view.add_argument("--port", type=int, default=0, help="a free one by default")
    view.add_argument("--no-browser", action="store_true", help="only print the address")

    report = add("report", "viewing", "write the explorer as one offline page")
    report.add_argument("-o", "--output", type=Path, default=Path("report.html"), help="report.html by default")
    report.add_argument("--no-scan", action="store_true", help="read the index alone")

    for command in (view, report):
        command.add_argument("--compare", help="a checkpoint to show the differences from")
    for command in (suggest, convert, combine, adapter, extract, report):
        command.add_argument("--overwrite", action="store_true", help="replace what is at the destination")
    return parser


def _add_rules(command: ArgumentParser) -> None:
    command.add_argument("--rules", type=Path, metavar="FILE", help="a .rules file to apply to the source")
    command.add_argument("-r", "--rule", action="append", default=[], help="one more rule; may be repeated")
