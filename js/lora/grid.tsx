import { ColorBar, formatInteger, formatNumber, Heatmap, useWidth } from "@kit";
import { useCallback, useRef } from "preact/hooks";
import type { Picture as Metric, Pictures } from "../messages/lora.generated";
import { MarkIcon, Marks } from "./marks";

/** A grid with one of its metrics. */
export type Picture = Pictures & Metric;
/** A row's id and a column. */
export type Cell = [row: number, column: number];

const LABEL_PIXELS = 15;
const FITTED_PIXELS = 400;
const TALLEST_PIXELS = 12_000;

/** Whether the rows are too many to label at the usual height. */
export const isCrowded = (picture: Picture) => picture.rows.length * LABEL_PIXELS > FITTED_PIXELS;

export function cellName(picture: Picture, [id, column]: Cell): string {
  const label = picture.rows.find((row) => row.id === id)?.label ?? "";
  const number = picture.columns[column];
  return picture.across === "layer" ? label.replace("*", String(number)) : `${label} expert ${number}`;
}

function isFlagged({ flags, columns }: Picture, row: number): boolean {
  return columns.some((_, at) => flags[row * columns.length + at]);
}

/** The rows whose labels there is room for. Flagged rows come first, so that a mark lies beside its own name. */
function labelledRows(picture: Picture, rowHeight: number): number[] {
  const all = picture.rows.map((_, at) => at);
  const apart = Math.ceil(LABEL_PIXELS / rowHeight - 1e-6);
  if (apart <= 1) return all;
  const chosen: number[] = [];
  for (const at of [...all.filter((at) => isFlagged(picture, at)), ...all.slice(apart >> 1)])
    if (chosen.every((other) => Math.abs(other - at) >= apart)) chosen.push(at);
  return chosen.sort((a, b) => a - b);
}

interface GridProps {
  picture: Picture;
  isTall: boolean;
  picked: Cell[];
  onPick?(cell: Cell, withShift: boolean): void;
}

export function Grid({ picture, isTall, picked, onPick }: GridProps) {
  const { rows, columns, values, flags, flag_names: flagNames } = picture;
  const [axis, width] = useWidth();
  const hasShift = useRef(false);
  const natural = rows.length * (rows.length <= 8 ? 28 : rows.length <= 18 ? 20 : LABEL_PIXELS);
  const height = Math.min(natural, isTall ? TALLEST_PIXELS : FITTED_PIXELS);
  const rowHeight = height / rows.length;
  const tickPixels = 9 + 7 * String(columns.at(-1)).length;
  const tickEvery = 2 ** Math.max(0, Math.ceil(Math.log2((tickPixels * columns.length) / (width || 800))));
  const scale = picture.is_diverging ? "diverging" : "sequential";
  const paint = useCallback(
    (index: number) =>
      Number.isNaN(values[index]) ? (flags[index] === 1 ? "--error-soft" : "--background") : undefined,
    [values, flags],
  );
  const noteShift = (event: MouseEvent | KeyboardEvent) => {
    hasShift.current = event.shiftKey;
  };
  const counts = new Array<number>(flagNames.length + 1).fill(0);
  for (let at = 0; at < flags.length; at++) counts[flags[at]] += 1;

  return (
    <div class="lora-grid">
      <span class="lora-corner muted small">{picture.across}</span>
      <div class="lora-ticks muted small" ref={axis} aria-hidden="true">
        {columns.map(
          (number, at) =>
            at % tickEvery === 0 && (
              <span key={at} style={{ left: `${((at + 0.5) / columns.length) * 100}%` }}>
                {number ?? "other"}
              </span>
            ),
        )}
      </div>
      <div class="lora-labels mono" style={{ height }}>
        {labelledRows(picture, rowHeight).map((at, place, all) => (
          <span
            key={rows[at].id}
            title={rows[at].name}
            style={{ top: (at + 0.5) * rowHeight - (place + 0.5) * LABEL_PIXELS }}
            class={all.length < rows.length && !isFlagged(picture, at) ? "muted" : ""}
          >
            <bdi>{rows[at].label}</bdi>
          </span>
        ))}
      </div>
      <div class="lora-plot" onClickCapture={noteShift} onKeyDownCapture={noteShift}>
        <Heatmap
          label={`${picture.title}, by ${picture.across}`}
          values={values}
          rows={rows.length}
          columns={columns.length}
          domain={picture.domain}
          scale={scale}
          height={height}
          paint={paint}
          onSelect={onPick && ((row, column) => onPick([rows[row].id, column], hasShift.current))}
          tooltip={(row, column) => {
            const index = row * columns.length + column;
            return (
              <>
                <div class="mono">{cellName(picture, [rows[row].id, column])}</div>
                {picture.title}: <b>{Number.isNaN(values[index]) ? "none" : formatNumber(values[index])}</b>
                {flags[index] > 0 && <b> · {flagNames[flags[index] - 1]}</b>}
              </>
            );
          }}
        />
        <Marks picture={picture} height={height} />
        {picked.map(([id, column]) => {
          const at = rows.findIndex((row) => row.id === id);
          const [left, share] = [column, 1].map((cells) => `${(cells / columns.length) * 100}%`);
          const box = { left, width: share, top: at * rowHeight, height: rowHeight };
          return at >= 0 && <span key={`${id} ${column}`} class="heatmap-cell selected" style={box} />;
        })}
      </div>
      <div class="lora-legend row wrap small">
        <span class="muted lora-title">{picture.title}</span>
        <ColorBar domain={picture.domain} scale={scale} />
        <span class="grow" />
        {flagNames.map(
          (flag, at) =>
            counts[at + 1] > 0 && (
              <span key={flag} class="lora-key">
                <MarkIcon flag={flag} />
                {flag} <span class="muted">{formatInteger(counts[at + 1])}</span>
              </span>
            ),
        )}
      </div>
    </div>
  );
}
