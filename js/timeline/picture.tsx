import { ColorBar, Empty, formatNumber, Heatmap, type ParamsOf, Pending, useQuery } from "@kit";
import { useCallback, useMemo } from "preact/hooks";
import type { Cells, Summary } from "../messages/timeline.generated";

export type Metric = ParamsOf<"timeline.cells">["metric"];
export type Rows = ParamsOf<"timeline.cells">["rows"];

const FLAGS: Record<string, { token: string; text: string }> = {
  zero: { token: "--muted", text: "all zero" },
  jump: { token: "--ramp-positive", text: "jump" },
  huge: { token: "--error", text: "huge" },
  inf: { token: "--inf", text: "Inf" },
  nan: { token: "--nan", text: "NaN" },
};
const UNITS = { change: "change, as a share of the norm before", norm: "norm", nonfinite: "NaN and Inf values" };
const MOST_PIXELS = 672;
const LABEL_PIXELS = 14;
const MOST_STEP_LABELS = 10;

interface PictureProps {
  summary: Summary;
  metric: Metric;
  rows: Rows;
  onOpen?(step: number, label: string): void;
}

export function Picture(props: PictureProps) {
  const query = useQuery("timeline.cells", { metric: props.metric, rows: props.rows });
  if (query.data === null) return <Empty>Nothing matches.</Empty>;
  return query.data ? <Grid {...props} cells={query.data} /> : <Pending query={query} />;
}

function Grid({ cells, summary, metric, onOpen }: PictureProps & { cells: Cells }) {
  const { labels, steps, values, flags, flag_names } = cells;
  const domain: [number, number] = [Math.log10(cells.domain[0]), Math.log10(cells.domain[1])];
  const logs = useMemo(() => Array.from(values, (value) => Math.max(-400, Math.min(400, Math.log10(value)))), [values]);
  const paint = useCallback(
    (index: number) => FLAGS[flag_names[flags[index]]]?.token ?? (Number.isNaN(values[index]) ? "--border" : undefined),
    [cells],
  );
  const rowPixels = Math.min(18, MOST_PIXELS / labels.length);
  const [everyRow, everyStep] = [Math.ceil(LABEL_PIXELS / rowPixels), Math.ceil(steps.length / MOST_STEP_LABELS)];
  const present = flag_names.filter((name, code) => name && Array.prototype.includes.call(flags, code));
  const tooltip = (row: number, column: number) => {
    const index = row * steps.length + column;
    return (
      <>
        <div>
          <span class="mono">{labels[row]}</span> at {summary.unit} {steps[column]}
        </div>
        {UNITS[metric]}: <b>{Number.isNaN(values[index]) ? "none" : formatNumber(values[index], 3)}</b>{" "}
        <b class="text-error">{FLAGS[flag_names[flags[index]]]?.text}</b>
      </>
    );
  };
  return (
    <div class="timeline">
      {summary.losses.length > 0 && <Loss summary={summary} />}
      <div class="timeline-labels mono small" aria-hidden="true">
        {labels.map(
          (label, row) =>
            row % everyRow === 0 && (
              <div
                key={label}
                class="clip"
                title={label}
                style={{
                  height: rowPixels * Math.min(everyRow, labels.length - row),
                  lineHeight: Math.max(rowPixels, LABEL_PIXELS),
                }}
              >
                <bdi>{label}</bdi>
              </div>
            ),
        )}
      </div>
      <Heatmap
        label="Heatmap of the run"
        values={logs}
        rows={labels.length}
        columns={steps.length}
        height={rowPixels * labels.length}
        {...{ domain, paint, tooltip }}
        onSelect={onOpen && ((row, column) => onOpen(steps[column], labels[row]))}
      />
      <span class="muted small timeline-name">{summary.unit}</span>
      <div class="timeline-steps muted small">
        {steps.map(
          (step, column) =>
            column % everyStep === 0 && (
              <span key={step} style={{ left: across(column, steps.length) }}>
                {step}
              </span>
            ),
        )}
      </div>
      <div class="row wrap small muted timeline-legend">
        <ColorBar domain={domain} format={(log) => formatNumber(10 ** log, 2)} />
        <span class="grow">{UNITS[metric]}</span>
        {present.map((name) => (
          <span key={name}>
            <span class="swatch" style={{ background: `var(${FLAGS[name].token})` }} /> {FLAGS[name].text}
          </span>
        ))}
      </div>
    </div>
  );
}

const across = (column: number, count: number) => `${(100 * (column + 0.5)) / count}%`;

/** Above the heatmap's columns. A loss that is NaN or infinite is a dot at the top. */
function Loss({ summary: { losses, loss_name, steps, unit } }: { summary: Summary }) {
  const finite = losses.filter((loss): loss is number => Number.isFinite(loss));
  const [low, high] = [Math.min(...finite), Math.max(...finite)];
  const scale = low > 0 && high > 20 * low ? Math.log : Number;
  const points = losses.flatMap((loss, column) => {
    if (loss === null) return [];
    const share = Number.isFinite(loss) ? (scale(loss) - scale(low)) / (scale(high) - scale(low) || 1) : 1;
    return [{ loss, step: steps[column], x: across(column, steps.length), y: `${90 - 80 * share}%` }];
  });
  const line = points.filter(({ loss }) => Number.isFinite(loss));
  return (
    <>
      <div class="timeline-name timeline-scale muted small">
        <span>{finite.length > 0 && formatNumber(high, 3)}</span>
        <b>
          {loss_name}
          {scale === Math.log && " (log)"}
        </b>
        <span>{finite.length > 0 && formatNumber(low, 3)}</span>
      </div>
      <svg class="timeline-loss" role="img" aria-label={`The ${loss_name} by ${unit}`}>
        {line.slice(1).map(({ step, x, y }, before) => (
          <line key={step} x1={line[before].x} y1={line[before].y} x2={x} y2={y} />
        ))}
        {points.map(({ loss, step, x, y }) => (
          <circle
            key={step}
            cx={x}
            cy={y}
            r={Number.isFinite(loss) ? 2.5 : 4}
            class={Number.isFinite(loss) ? "" : "bad"}
          >
            <title>{`${formatNumber(loss)} at ${unit} ${step}`}</title>
          </circle>
        ))}
      </svg>
    </>
  );
}
