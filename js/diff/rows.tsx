import { Badge, type Column, formatInteger, formatNumber, formatShape, Icon, ShareBar, type Tone } from "@kit";
import { Key } from "../health/shared";

export type Status = "changed" | "reshaped" | "added" | "removed" | "same";

export interface TensorDiff {
  status: Status;
  max_abs: number;
  rel_l2: number;
  cosine: number;
  relation: string;
  amount: number;
  differing: number | null;
  norm_a: number;
  shape_a: number[] | null;
  shape_b: number[] | null;
  dtype_a: string | null;
  dtype_b: string | null;
}

interface ModuleDiff {
  counts: Record<Status, number>;
  max_abs?: number;
  rel_l2?: number;
}

export type Row = { path: string; name: string; level: number; is_open?: boolean } & (TensorDiff | ModuleDiff);

export const TONES: Record<Status, Tone> = {
  changed: "info",
  reshaped: "warning",
  added: "ok",
  removed: "warning",
  same: "neutral",
};

const DECADES = 6; // the bar spans relative changes from 1e-6 to 1

/** How a tensor differs, where that can be said in a few words. */
export function explain(row: TensorDiff): string {
  const { relation, amount, shape_a, shape_b } = row;
  if (relation === "offset") return `${amount < 0 ? "−" : "+"} ${formatNumber(Math.abs(amount), 6)}`;
  if (relation === "factor") return `× ${formatNumber(amount, 6)}`;
  if (relation === "non-finite") return "NaN or Inf";
  if (relation === "rounding") return `rounding, ${row.dtype_a} → ${row.dtype_b}`;
  if (relation) return relation;
  if (!shape_a || !shape_b) return formatShape(shape_a ?? shape_b ?? []);
  if (row.status === "reshaped") return `${formatShape(shape_a)} → ${formatShape(shape_b)}`;
  if (row.status === "changed" && row.norm_a === 0) return "was all zero";
  return row.dtype_a === row.dtype_b ? "" : `${row.dtype_a} → ${row.dtype_b}`;
}

export function TensorStatus({ row }: { row: TensorDiff }) {
  const words = explain(row);
  return (
    <span title={words}>
      <Badge tone={row.relation === "non-finite" ? "error" : TONES[row.status]}>{row.status}</Badge> {words}
    </span>
  );
}

function ModuleStatus({ counts }: ModuleDiff) {
  const present = (Object.entries(counts) as [Status, number][]).filter(([, count]) => count);
  const isFrozen = present.length === 1 && counts.same > 0;
  const labels = present.map(([status, count]) => `${formatInteger(count)} ${isFrozen ? "frozen" : status}`);
  return (
    <span class="diff-counts" title={labels.join(", ")}>
      {present.map(([status], index) => (
        <Badge key={status} tone={TONES[status]}>
          {labels[index]}
        </Badge>
      ))}
    </span>
  );
}

function Name({ row }: { row: Row }) {
  return (
    <div class="diff-name" style={{ paddingLeft: (row.level - 1) * 14 }}>
      <span class={`diff-twisty ${row.is_open ? "open" : ""}`}>{"counts" in row && <Icon name="chevron" />}</span>
      <Key name={row.name} />
    </div>
  );
}

function RelativeChange({ row }: { row: Row }) {
  const value = row.rel_l2;
  if (!value) return <span class="muted">{value === 0 ? "0" : ""}</span>;
  const share = Math.max(0.02, 1 + Math.log10(value) / DECADES);
  const color = Number.isFinite(row.max_abs) ? undefined : "var(--error)";
  return (
    <div class="diff-change">
      <ShareBar share={share} color={color} text="" />
      {formatNumber(value, 3)}
    </div>
  );
}

function figure(value: number | undefined, format: (value: number) => string, isPlain: boolean) {
  if (value === undefined || Number.isNaN(value)) return null;
  return <span class={isPlain ? "muted" : ""}>{format(value)}</span>;
}

export function columnsFor(isTree: boolean): Column<Row>[] {
  return [
    {
      title: isTree ? "Module" : "Tensor",
      width: "5fr",
      cell: (row) => (isTree ? <Name row={row} /> : <Key name={row.name} />),
    },
    {
      title: "Status",
      width: "4fr",
      cell: (row) => ("counts" in row ? <ModuleStatus {...row} /> : <TensorStatus row={row} />),
    },
    { title: "Relative change", width: 116, align: "right", cell: (row) => <RelativeChange row={row} /> },
    {
      title: "Max |Δ|",
      width: 60,
      align: "right",
      cell: (row) => figure(row.max_abs, (value) => formatNumber(value, 3), !row.max_abs),
    },
    {
      title: "Cosine",
      width: 60,
      align: "right",
      cell: (row) => ("counts" in row ? null : figure(row.cosine, (value) => value.toFixed(4), row.status === "same")),
    },
  ];
}
