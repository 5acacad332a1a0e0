import { Badge, type Column, formatInteger, formatNumber, formatShape, Icon, ShareBar, type Tone } from "@kit";
import { Key } from "../health/shared";
import type { ModuleRow, TensorRow } from "../messages/diff.generated";

export type Verdict = TensorRow["verdict"];
export type Row = TensorRow | ModuleRow;

export const TONES: Record<Verdict, Tone> = {
  error: "error",
  collision: "error",
  changed: "info",
  reshaped: "warning",
  added: "warning",
  removed: "warning",
  rounding: "neutral",
  tied: "neutral",
  mask: "neutral",
  same: "neutral",
};

const DECADES = 6; // the bar spans relative changes from 1e-6 to 1

/** How a tensor differs, where that can be said in a few words. */
export function explain(row: TensorRow): string {
  const { relation, amount, shape_a, shape_b } = row;
  if (row.problem) return row.problem;
  if (relation === "tied" || relation === "mask") return `stored only in the ${shape_a ? "first" : "second"}`;
  if (relation === "offset") return `${amount < 0 ? "−" : "+"} ${formatNumber(Math.abs(amount), 6)}`;
  if (relation === "factor") return `× ${formatNumber(amount, 6)}`;
  if (relation === "non-finite") return "NaN or Inf";
  if (relation === "rounding") return row.dtype_a === row.dtype_b ? "to 16 bits" : `${row.dtype_a} → ${row.dtype_b}`;
  if (relation) return relation;
  if (!shape_a || !shape_b) return formatShape(shape_a ?? shape_b ?? []);
  if (row.verdict === "reshaped") return `${formatShape(shape_a)} → ${formatShape(shape_b)}`;
  if (row.verdict === "changed" && row.norm_a === 0) return "was all zero";
  return row.dtype_a === row.dtype_b ? "" : `${row.dtype_a} → ${row.dtype_b}`;
}

export function TensorStatus({ row }: { row: TensorRow }) {
  const words = explain(row);
  return (
    <span title={words}>
      <Badge tone={row.relation === "non-finite" ? "error" : TONES[row.verdict]}>{row.verdict}</Badge> {words}
    </span>
  );
}

/** It is about all the module's tensors, whichever of them the filters show. */
function ModuleStatus({ counts, is_frozen }: ModuleRow) {
  const present = Object.entries(counts) as [Verdict, number][];
  const total = present.reduce((sum, [verdict, count]) => sum + (verdict === "mask" ? 0 : count), 0);
  const title = present.map(([verdict, count]) => `${formatInteger(count)} ${verdict}`).join(", ");
  return (
    <span class="diff-counts" title={title}>
      {is_frozen ? (
        <>
          <Badge>{formatInteger(total)} frozen</Badge>
          {counts.rounding > 0 && <span class="muted">but for rounding</span>}
        </>
      ) : (
        present.map(([verdict, count]) => (
          <Badge key={verdict} tone={TONES[verdict]}>
            {formatInteger(count)} {verdict}
          </Badge>
        ))
      )}
    </span>
  );
}

function Name({ row }: { row: Row }) {
  const isModule = "counts" in row;
  return (
    <div class="diff-name" style={{ paddingLeft: (row.level - 1) * 14 }}>
      <span class={`diff-twisty ${isModule && row.is_open ? "open" : ""}`}>{isModule && <Icon name="chevron" />}</span>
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

function figure(value: number | null, format: (value: number) => string, isPlain: boolean) {
  if (value === null || Number.isNaN(value)) return null;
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
      cell: (row) => ("counts" in row ? null : figure(row.cosine, (value) => value.toFixed(4), row.verdict === "same")),
    },
  ];
}
