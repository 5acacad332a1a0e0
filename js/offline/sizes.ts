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

function moduleOf(key: string, depth: number, separator: string): string {
  return key.split(separator).slice(0, -1).slice(0, depth).join(separator) || key;
}

export function modules(tensors: Tensor[], depth: number, separator: string) {
  const paths = [...new Set(tensors.map(({ key }) => moduleOf(key, depth, separator)))].map((name) =>
    name.split(separator),
  );
  const parents = new Set(
    paths.flatMap((path) => path.slice(1).map((_, last) => path.slice(0, last + 1).join(separator))),
  );
  // A tensor beside submodules stands for itself, so that a name has one size at every depth.
  const nameOf = ({ key }: Tensor) =>
    parents.has(moduleOf(key, depth, separator)) ? key : moduleOf(key, depth, separator);
  return ranked(tensors, nameOf, "params")
    .map((group) => {
      const [fp32, fp16, int8, int4] = Object.values(BITS).map((bits) => Math.ceil((group.params * bits) / 8));
      return { ...group, module: group.name, fp32, fp16, int8, int4 };
    })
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
