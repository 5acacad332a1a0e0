function abbreviate(amount: number, units: string[]): string {
  let power = 0;
  while (Math.abs(amount) / 1000 ** power >= 999.5 && power < units.length - 1) power += 1;
  return `${Number((amount / 1000 ** power).toPrecision(3))}${units[power]}`;
}

export const formatBytes = (count: number) => abbreviate(count, [" B", " kB", " MB", " GB", " TB", " PB"]);
export const formatCount = (count: number) => abbreviate(count, ["", " K", " M", " B", " T"]);
export const formatInteger = (count: number) => count.toLocaleString("en-US");
export const formatShape = (shape: ArrayLike<number>) => Array.from(shape).join(" × ") || "scalar";

export function formatPercent(share: number): string {
  if (!Number.isFinite(share)) return "–";
  return share > 0 && share < 0.001 ? "<0.1%" : `${(share * 100).toFixed(share === 0 || share === 1 ? 0 : 1)}%`;
}

/** A tensor's value or statistic, to a few significant digits. */
export function formatNumber(value: number | null | undefined, digits = 4): string {
  if (value === null || value === undefined) return "–";
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "Inf" : "-Inf";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 10 ** digits) return String(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(digits)));
}

/** One element of a tensor, with the digits that tell it from every other value of its type. */
export function formatValue(value: number): string {
  if (!Number.isFinite(value)) return formatNumber(value);
  if (Number.isSafeInteger(value)) return String(value);
  const readBack = Math.fround(value) === value ? Math.fround : Number;
  let digits = 1;
  while (digits < 17 && readBack(Number(value.toPrecision(digits))) !== value) digits += 1;
  return formatNumber(value, digits);
}

/** The fewest digits, from 3 up, with which two different numbers read differently. */
export function digitsToTell(low: number, high: number): number {
  let digits = 3;
  while (low < high && digits < 17 && formatNumber(low, digits) === formatNumber(high, digits)) digits += 1;
  return digits;
}

/** `counted(2, "tensor")` is "2 tensors". */
export function counted(count: number, noun: string, plural = `${noun}s`): string {
  return `${formatInteger(count)} ${count === 1 ? noun : plural}`;
}

/** A path in the Hub's cache, as the name of its repository. */
export function withoutHubCache(path: string): string {
  return path.replace(/^.*[/\\]models--([^/\\]+)[/\\]snapshots[/\\][0-9a-f]{40}/, (_, name) => name.replace("--", "/"));
}

/** The colour of a layer kind, for CSS. */
export const kindColor = (kind: string) => `var(--kind-${kind}, var(--kind-other))`;
