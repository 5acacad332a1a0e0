import type { TensorFacts } from "../messages/inspector.generated";

export interface Tensor extends TensorFacts, Record<string, unknown> {
  key: string;
  params: number;
}

export interface Sum {
  tensors: number;
  params: number;
  nbytes: number;
}

/** Of the tensors that are tied to one another, only the first keeps its parameters and bytes. */
export function countOnce(tensors: Tensor[]): Tensor[] {
  const seen = new Set<string>();
  return tensors.map((tensor) => {
    const isCopy = seen.has(tensor.tied_to ?? tensor.key);
    seen.add(tensor.tied_to ?? tensor.key);
    if (isCopy) return { ...tensor, params: 0, nbytes: 0, isCopy };
    return tensor.tied_to && !tensor.helper_of ? { ...tensor, params: tensor.numel } : tensor;
  });
}

export function sum(tensors: Tensor[]): Sum {
  const total = (name: "params" | "nbytes") => tensors.reduce((all, tensor) => all + tensor[name], 0);
  return { tensors: tensors.length, params: total("params"), nbytes: total("nbytes") };
}

/** The sums for each name, with their share of one measure, largest first. */
export function ranked(tensors: Tensor[], nameOf: (tensor: Tensor) => string, by: keyof Sum) {
  const groups = new Map<string, Tensor[]>();
  for (const tensor of tensors) {
    const name = nameOf(tensor);
    if (!groups.get(name)?.push(tensor)) groups.set(name, [tensor]);
  }
  const whole = sum(tensors)[by] || 1;
  return Array.from(groups, ([name, members]) => ({ name, members, ...sum(members) }))
    .map((group) => ({ ...group, share: group[by] / whole }))
    .sort((a, b) => b[by] - a[by] || b.nbytes - a.nbytes || b.tensors - a.tensors);
}

export const naturally = new Intl.Collator("en", { numeric: true }).compare;

const PYTHON_ONLY: Record<string, string> = { "\\A": "^", "\\Z": "$", "\\z": "$", "(?P<": "(?<", "(?i:": "(?:" };

/** A test by a pattern in Python's spelling. Case is ignored anyway, so `(?i)` is dropped. */
function asRegex(pattern: string): (key: string) => boolean {
  const spelled = pattern.replace(/\\.|\(\?[aimsu]+\)|\(\?P=(\w+)\)|\(\?P<|\(\?i:/g, (sign, group) => {
    if (group) return `\\k<${group}>`;
    return PYTHON_ONLY[sign] ?? (sign.startsWith("(") ? "" : sign);
  });
  try {
    const compiled = new RegExp(spelled, "i");
    return (key) => compiled.test(key);
  } catch {
    throw new Error(`'${pattern}' is not a valid pattern. Correct it, or search as text.`);
  }
}

/** The test of a key, by the rules of ckpt_widgets/analysis/search.py. */
export function matcher(query: string, mode: string, keys: string[]): (key: string) => boolean {
  const words = query.toLowerCase().split(/\s+/);
  const asText = (key: string) => words.every((word) => key.toLowerCase().includes(word));
  if (mode === "text" || (mode === "auto" && keys.some(asText))) return asText;
  const isQuoted = /^\/.+\/$/.test(query) && (mode === "auto" || (mode === "regex" && !keys.some(asRegex(query))));
  if (isQuoted) return asRegex(query.slice(1, -1));
  if (mode === "regex" || (mode === "auto" && /[\\^$|(+{]/.test(query))) return asRegex(query);
  if (mode === "auto" && !/[*?[]/.test(query)) return asText;
  const body = query.replace(/\[!?[^\]]+\]|\W/g, (sign) => {
    if (sign.length > 1) return sign.replace("[!", "[^");
    return { "*": ".*", "?": "." }[sign] ?? `\\${sign}`;
  });
  const asGlob = asRegex((query.startsWith(".") ? "" : "(?<![^./])") + body + (query.endsWith(".") ? "" : "(?![^./])"));
  return mode === "auto" && /^[^*?].*\.\*/.test(query) && !keys.some(asGlob) ? asRegex(query) : asGlob;
}
