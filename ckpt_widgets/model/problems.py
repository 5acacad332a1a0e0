"""What looks wrong in a group of tensors, from their records alone."""

from collections.abc import Mapping

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.contents import Contents, Tensors
from ckpt_widgets.model.quantization.weight import Quantized


def tensor_problems(tensors: Tensors, quantized: Mapping[str, Quantized], contents: Contents) -> list[str]:
    problems = _absent_values(tensors, contents)
    refused = [key for key, weight in quantized.items() if weight.refusal]
    if unknown := [key for key in refused if quantized[key].shape is None]:
        problems.append(
            f"The packing of {listed(unknown)} is unknown, so the counts are of stored elements, not parameters. "
            f"For {unknown[0]}, {quantized[unknown[0]].cause}."
        )
    if counted_only := [key for key in refused if quantized[key].shape is not None]:
        problems.append(
            f"{listed(counted_only)} cannot be dequantized. For {counted_only[0]}, {quantized[counted_only[0]].cause}."
        )
    return problems


def fatal_problems(tensors: Tensors, contents: Contents) -> list[str]:
    """The problems which mean that this is not a whole model."""
    # An empty buffer may be a placeholder; an empty weight is not.
    needed = {key: record for key, record in tensors.items() if 0 not in record.shape or _is_parameter(key)}
    return contents.gaps + _absent_values(needed or tensors, contents)


def _absent_values(tensors: Tensors, contents: Contents) -> list[str]:
    problems = []
    if not tensors:
        problems.append(f"{contents.name} holds no tensors.")
    if empty := [key for key, record in tensors.items() if 0 in record.shape and _should_have_values(key, record)]:
        problems.append(
            f"{counted(len(empty), 'tensor is', 'tensors are')} empty ({listed(empty)}), probably saved before "
            "gathering, under DeepSpeed ZeRO-3 or FSDP. Gather the parameters and save again."
        )
    if contents.files and (valueless := [key for key, record in tensors.items() if record.blob is None]):
        problems.append(f"{listed(valueless)} had no values to save: the model was on the meta device.")
    return problems


def _should_have_values(key: str, record: TensorRecord) -> bool:
    # GPTQ leaves g_idx empty without activation order, Transformer Engine its extra state, and ONNX an unused input.
    is_placeholder = key.endswith(("g_idx", "_extra_state")) or record.backend == "onnx"
    return not is_placeholder and (record.shape == (0,) or _is_parameter(key))


def _is_parameter(key: str) -> bool:
    return key.endswith(("weight", "bias")) or "lora" in key
