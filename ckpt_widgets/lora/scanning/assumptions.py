"""The layout in which stacked and fused factors were read, so that no expert is blamed on an unseen guess."""

from dataclasses import dataclass

from ckpt_widgets.lora.reading.adapter import AdapterIndex
from ckpt_widgets.lora.reading.layout import CHOICES
from ckpt_widgets.lora.reading.modules import DENSE, FUSED, STACKED, Module


@dataclass(frozen=True)
class Assumptions:
    text: str
    choices: dict[str, str]  # the settings of `Layout` that matter here, each with the value in use


def layout_assumptions(adapter: AdapterIndex, by_base: bool | None = None) -> Assumptions:
    """`by_base` is whether the shapes of a base show that the fused updates are transposed."""
    modules, layout = [] if adapter.is_plain else adapter.modules, adapter.layout
    stacks = [module for module in modules if module.kind in (STACKED, FUSED)]
    fused = next((module for module in stacks if module.kind == FUSED), None)
    sentences, choices = [], {}
    if fused:
        choices["order"] = "peft" if layout.order == "auto" else layout.order
        sentences.append(f"{fused.count} fused experts of rank {fused.rank}, in {CHOICES['order'][choices['order']]}")
    if stacks:
        choices["orientation"], sentence = _orientation(adapter, fused or stacks[0], by_base)
        sentences.append(sentence)
    if shared := next((module.shared for module in stacks if module.shared), ""):
        sentences.append(CHOICES["shared"][shared])
    if stacks or layout.shared != "auto" or any(len(set(module.ranks.values())) > 1 for module in modules):
        choices["shared"] = shared or "none"
    if fused or layout.experts or any(map(may_hold_experts, modules)):
        choices["experts"] = str(fused.count) if fused else ""
    return Assumptions("Read as " + "; ".join(sentences) if sentences else "", choices)


def may_hold_experts(module: Module) -> bool:
    is_container = module.name.replace(".base_layer", "").endswith("experts") or module.parameter not in ("", "weight")
    return module.kind == DENSE and is_container and module.stated_rank != module.rank


def _orientation(adapter: AdapterIndex, module: Module, by_base: bool | None) -> tuple[str, str]:
    if not module.is_peft_fused:
        sides = {"A": ["rank", "in"], "B": ["out", "rank"]}
        shapes = [f"{role} [experts, {', '.join(sides[role][:: -1 if role in module.turned else 1])}]" for role in "AB"]
        return "transposed" if module.turned else "standard", " and ".join(shapes)
    if adapter.layout.orientation != "auto":
        is_transposed, reason = adapter.layout.orientation == "transposed", "as stated"
    elif by_base is not None:
        is_transposed, reason = by_base, "by the base"
    else:
        is_old = adapter.config.takes_experts_inputs_first
        is_transposed, reason = bool(is_old), "assumed" if is_old is None else "by the PEFT version"
    update = "the transpose of BA" if is_transposed else "BA"
    return "transposed" if is_transposed else "standard", f"the update is {update} ({reason})"
