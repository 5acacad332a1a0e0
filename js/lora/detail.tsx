import {
  Badge,
  Button,
  type Column,
  Empty,
  Facts,
  formatInteger,
  formatNumber,
  formatShape,
  formatValue,
  GoTo,
  Heatmap,
  Histogram,
  Notice,
  Pending,
  Section,
  Segmented,
  Table,
  useQuery,
  useRows,
} from "@kit";
import { useState } from "preact/hooks";
import type { Detail, Matrix, RawRow } from "../messages/lora.generated";
import type { Cell } from "./grid";

function Flag({ flag }: { flag?: string }) {
  const tone = flag === "untrained" ? "neutral" : flag === "dead" || flag === "outlier" ? "warning" : "error";
  return flag ? <Badge tone={tone}>{flag}</Badge> : null;
}

export function ExpertDetail({ across, cell }: { across: string; cell: Cell }) {
  const query = useQuery("lora.detail", { across, cell });
  if (!query.data) return <Pending query={query} />;
  const { matrices, problem } = query.data;
  return (
    <>
      {problem && <Notice tone="error">{problem}</Notice>}
      <div class="lora-cards">
        {matrices.map((matrix) => (
          <MatrixCard key={matrix.matrix} matrix={matrix} />
        ))}
        {!problem && <Spectrum detail={query.data} />}
      </div>
    </>
  );
}

function MatrixCard({ matrix }: { matrix: Matrix }) {
  const { thumbnail, edges, counts, shape } = matrix;
  const isWhole = thumbnail.values.length === shape.reduce((count, size) => count * size, 1);
  const count = (amount: number) => <span class={amount ? "text-error" : ""}>{formatInteger(amount)}</span>;
  return (
    <Section title={`${matrix.matrix} · ${formatShape(shape)}`} actions={<Flag flag={matrix.flag} />}>
      <Heatmap
        label={`The values of ${matrix.matrix}`}
        {...thumbnail}
        domain={[-thumbnail.limit, thumbnail.limit]}
        scale="diverging"
        height={56}
        tooltip={(row, column) => (
          <>
            {isWhole
              ? `[${(thumbnail.is_turned ? [column, row] : [row, column]).join(", ")}]`
              : "Largest in this block"}
            : <b>{formatNumber(thumbnail.values[row * thumbnail.columns + column])}</b>
          </>
        )}
      />
      <span class="muted small clip" title={matrix.key}>
        {matrix.dtype}, {matrix.layout} in the file{thumbnail.is_turned && "; rows drawn across"}
      </span>
      {matrix.bad_values && <span class="text-error small">{matrix.bad_values}</span>}
      {counts.length > 0 && (
        <Histogram label={`Histogram of ${matrix.matrix}`} edges={edges} counts={counts} height={44} />
      )}
      <Facts
        facts={[
          [
            "NaN / Inf",
            <>
              {count(matrix.nan)} / {count(matrix.inf)}
            </>,
          ],
          ["Zero / non-zero", `${formatInteger(matrix.zero)} / ${formatInteger(matrix.nonzero)}`],
          ["Mean", matrix.nonzero ? formatNumber(matrix.mean) : "–"],
          ["Norm", formatNumber(matrix.norm)],
        ]}
      />
    </Section>
  );
}

function Spectrum({ detail }: { detail: Detail }) {
  const { singular_values: values, update } = detail;
  const title = update ? "Singular values of BA" : `${detail.is_spectrum_cut ? "Largest s" : "S"}ingular values`;
  return (
    <Section title={title} actions={<Flag flag={update?.flag} />}>
      {values.length ? (
        <div>
          <div class="histogram-bars lora-spectrum" role="img" aria-label={title}>
            {Array.from(values, (value, at) => (
              <span key={at} title={`σ${at + 1} = ${formatNumber(value)}`}>
                {value > 0 && <span style={{ height: `${(100 * value) / values[0]}%` }} />}
              </span>
            ))}
          </div>
          <div class="axis">
            <span>{formatNumber(values[0], 3)}</span>
            <span>{formatNumber(values[values.length - 1], 3)}</span>
          </div>
        </div>
      ) : (
        <div class="lora-spectrum lora-none muted">None, as not all values are finite.</div>
      )}
      {update && (
        <Facts
          facts={[
            ["Rank", detail.rank],
            ["Effective rank", values.length ? formatNumber(update.effective_rank, 3) : "–"],
            ["Scale", detail.scale === null ? "unknown" : formatNumber(detail.scale)],
            ["Norm", values.length ? formatNumber(update.norm) : "–"],
          ]}
        />
      )}
    </Section>
  );
}

interface CompareProps {
  across: string;
  cells: Cell[];
  names: string[];
  isPlain: boolean;
}

/** Two experts' raw values. A stored value that differs from the indexed one is what a layout fault looks like. */
export function Compare({ across, cells, names, isPlain }: CompareProps) {
  const [factor, setFactor] = useState("B");
  const [moveTo, setMoveTo] = useState<{ index: number }>();
  const question = { across, cells, role: isPlain ? "W" : factor };
  const rows = useRows("lora.raw", question);
  const bad = useQuery("lora.bad_values", question).data;
  const jump = (stops: number[]) => setMoveTo({ index: stops.find((row) => row > (moveTo?.index ?? -1)) ?? stops[0] });
  const side = (order: "indexed" | "stored", at: number): Column<RawRow> => ({
    title: `${names[at]}, ${order === "indexed" ? "index" : "storage"} order`,
    align: "right",
    cell(row) {
      const value = row[order][at];
      const differs = !Object.is(value, row.indexed[at]);
      const tone = value !== null && !Number.isFinite(value) ? "text-error" : differs ? "text-warning" : "";
      return <span class={`mono ${tone}`}>{`${differs ? "≠ " : ""}${value === null ? "" : formatValue(value)}`}</span>;
    },
  });
  return (
    <>
      <div class="row">
        {!isPlain && (
          <Segmented
            label="Factor"
            value={factor}
            options={["A", "B"].map((name) => [name, name] as const)}
            onChange={setFactor}
          />
        )}
        <span class="muted small">
          Storage order is the order in memory, as C code reads it. ≠ marks where it differs from index order.
        </span>
      </div>
      {bad?.sentences.map(
        (text, at) => text && <span key={at} class="text-error small">{`${names[at]}: ${text}`}</span>,
      )}
      {bad && bad.shape.length > 0 && (
        <div class="row wrap">
          {bad.rows.length > 0 && <Button onClick={() => jump(bad.rows)}>Next bad value</Button>}
          <div class="grow">
            <GoTo
              shape={bad.shape}
              onGo={(index) => setMoveTo({ index: index.reduce((flat, at, axis) => flat * bad.shape[axis] + at, 0) })}
            />
          </div>
        </div>
      )}
      <Table
        moveTo={moveTo}
        label="Raw values"
        rows={rows}
        height={240}
        empty={<Empty>Neither has this factor.</Empty>}
        columns={[
          { title: "Index", width: 80, cell: (row) => <span class="mono muted">[{row.index}]</span> },
          ...(["indexed", "stored"] as const).flatMap((order) => [side(order, 0), side(order, 1)]),
        ]}
      />
    </>
  );
}
