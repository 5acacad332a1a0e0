// The overview, shapes and footprint of a selection, as the kernel's panels of those names give them.
import { naturally, ranked, sum, type Tensor } from "./tensors";

const BITS: Record<string, number> = { fp32: 32, fp16: 16, int8: 8, int4: 4 };

export function breakdown(tensors: Tensor[], by: string) {
  return ranked(tensors, (tensor) => tensor[by] as string, "params");
}

export function shapes(tensors: Tensor[], rankBy: unknown) {
  return ranked(tensors, ({ shape }) => shape.join(), rankBy === "count" ? "tensors" : "nbytes").map((group) => ({
    ...group,
    shape: group.members[0].shape,
    count: group.tensors,
    examples: group.members.slice(0, 3).map(({ key }) => key),
  }));
}

export function moduleOf(key: string, depth: number, separator: string): string {
  return key.split(separator).slice(0, -1).slice(0, depth).join(separator) || key;
}

export function modules(tensors: Tensor[], depth: number, separator: string) {
  const sizes = (params: number) => Object.entries(BITS).map(([name, bits]) => [name, Math.ceil((params * bits) / 8)]);
  return ranked(tensors, ({ key }) => moduleOf(key, depth, separator), "params")
    .map((group) => ({ ...group, module: group.name, ...(Object.fromEntries(sizes(group.params)) as object) }))
    .sort((a, b) => b.params - a.params || naturally(a.name, b.name));
}

export function estimate(tensors: Tensor[], chosen: Tensor[], prune: number, precision: string) {
  const names = new Set(chosen.map((tensor) => tensor.tied_to ?? tensor.key));
  const [before, pruned] = [sum(tensors), sum(tensors.filter((tensor) => names.has(tensor.tied_to ?? tensor.key)))];
  const params = before.params - Math.round(pruned.params * prune);
  const nbytes =
    precision in BITS ? Math.ceil((params * BITS[precision]) / 8) : before.nbytes - Math.round(pruned.nbytes * prune);
  return {
    params,
    nbytes,
    compression: before.nbytes / nbytes,
    params_before: before.params,
    nbytes_before: before.nbytes,
  };
}
