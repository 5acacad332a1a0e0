import type { ComponentChildren } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { digitsToTell, formatNumber } from "./format";
import { useShell } from "./shell";
import { Tooltip, token, useWidth } from "./surface";

type Cell = [row: number, column: number];
type Scale = keyof typeof RAMPS;

const RAMPS = {
  diverging: ["--ramp-negative", "--ramp-zero", "--ramp-positive"],
  sequential: ["--ramp-zero", "--ramp-middle", "--ramp-high"],
};
const STEPS: Record<string, Cell> = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const GAPS_FROM_PIXELS = 9;
const RING_PIXELS = 6;
const MOST_RINGS = 64;

interface HeatmapProps {
  label: string;
  /** Row by row. NaN and infinities get colours of their own. */
  values: ArrayLike<number>;
  rows: number;
  columns: number;
  domain: [low: number, high: number];
  scale?: Scale;
  /** It is as wide as its parent. */
  height: number;
  /** The name of a theme token, such as "--error", for a cell that the scale should not colour. */
  paint?(index: number): string | undefined;
  tooltip(row: number, column: number): ComponentChildren;
  selected?: Cell | null;
  onSelect?(row: number, column: number): void;
}

/** A matrix on a canvas. The pointer or the arrow keys show a cell's tooltip; a click or Enter selects it. */
export function Heatmap(props: HeatmapProps) {
  const { label, values, rows, columns, domain, scale = "sequential", height, paint, selected, onSelect } = props;
  const { theme } = useShell();
  const [frame, width] = useWidth();
  const canvas = useRef<HTMLCanvasElement>(null);
  const [pointed, setPointed] = useState<Cell | null>(null);
  const cursor = pointed && pointed[0] < rows && pointed[1] < columns ? pointed : null;
  const [low, high] = domain;

  useEffect(() => {
    if (canvas.current && width && rows && columns) draw(canvas.current, props, width);
  }, [values, rows, columns, low, high, scale, paint, width, height, theme]);

  const clamp = (row: number, column: number): Cell => [
    Math.max(0, Math.min(rows - 1, Math.floor(row))),
    Math.max(0, Math.min(columns - 1, Math.floor(column))),
  ];
  const cellAt = (event: MouseEvent) => clamp((event.offsetY / height) * rows, (event.offsetX / width) * columns);
  const onKeyDown = (event: KeyboardEvent) => {
    const step = STEPS[event.key];
    if (step) setPointed(cursor ? clamp(cursor[0] + step[0], cursor[1] + step[1]) : (selected ?? [0, 0]));
    else if (cursor && (event.key === "Enter" || event.key === " ")) onSelect?.(...cursor);
    else return;
    event.preventDefault();
  };
  const box = ([row, column]: Cell) => ({
    left: (column * width) / columns,
    top: (row * height) / rows,
    width: width / columns,
    height: height / rows,
  });

  return (
    <div class="heatmap" ref={frame} style={{ height }}>
      <canvas
        ref={canvas}
        role="img"
        aria-label={label}
        tabIndex={0}
        style={{ cursor: onSelect ? "pointer" : "crosshair" }}
        onPointerMove={(event) => setPointed(cellAt(event))}
        onPointerLeave={() => setPointed(null)}
        onBlur={() => setPointed(null)}
        onClick={(event) => onSelect?.(...cellAt(event))}
        onKeyDown={onKeyDown}
      />
      {selected && <span class="heatmap-cell selected" style={box(selected)} />}
      {cursor && <span class="heatmap-cell" style={box(cursor)} />}
      {cursor && (
        <Tooltip x={box(cursor).left + width / columns / 2} y={box(cursor).top} width={width}>
          {props.tooltip(...cursor)}
        </Tooltip>
      )}
    </div>
  );
}

interface ColorBarProps {
  domain: [low: number, high: number];
  scale?: Scale;
  format?(value: number): string;
}

export function ColorBar({
  domain,
  scale = "sequential",
  format = (value) => formatNumber(value, digitsToTell(...domain)),
}: ColorBarProps) {
  const stops = RAMPS[scale].map((name) => `var(${name})`).join();
  return (
    <span class="color-bar">
      {format(domain[0])}
      <span style={{ background: `linear-gradient(to right, ${stops})` }} />
      {format(domain[1])}
    </span>
  );
}

function draw(canvas: HTMLCanvasElement, props: HeatmapProps, width: number): void {
  const { values, rows, columns, height, paint } = props;
  const [low, high] = props.domain;
  const known: Record<string, number[]> = {};
  const channels = (name: string) => {
    known[name] ??= [1, 3, 5].map((at) => Number.parseInt(token(canvas, name).slice(at, at + 2), 16));
    return known[name];
  };
  const [first, middle, last] = RAMPS[props.scale ?? "sequential"].map(channels);
  const image = new ImageData(columns, rows);
  for (let index = 0; index < rows * columns; index++) {
    const value = values[index];
    const own = paint?.(index) ?? (Number.isFinite(value) ? undefined : Number.isNaN(value) ? "--nan" : "--inf");
    const place = high > low ? Math.max(0, Math.min(2, (2 * (value - low)) / (high - low))) : 1;
    const [from, to, mix] = place < 1 ? [first, middle, place] : [middle, last, place - 1];
    for (let c = 0; c < 3; c++) image.data[index * 4 + c] = own ? channels(own)[c] : from[c] + (to[c] - from[c]) * mix;
    image.data[index * 4 + 3] = 255;
  }
  const cells = Object.assign(document.createElement("canvas"), { width: columns, height: rows });
  cells.getContext("2d")?.putImageData(image, 0, 0);

  // Never fewer pixels than cells: a lone NaN must not be sampled away.
  canvas.width = Math.max(columns, Math.round(width * devicePixelRatio));
  canvas.height = Math.max(rows, Math.round(height * devicePixelRatio));
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  context.imageSmoothingEnabled = false;
  context.drawImage(cells, 0, 0, canvas.width, canvas.height);
  if (Math.min(width / columns, height / rows) < GAPS_FROM_PIXELS) {
    ringBadCells(canvas, props);
    return;
  }
  for (let row = 1; row < rows; row++) context.clearRect(0, Math.round((row * canvas.height) / rows), canvas.width, 1);
  for (let at = 1; at < columns; at++)
    context.clearRect(Math.round((at * canvas.width) / columns), 0, 1, canvas.height);
}

/** A few bad cells of a pixel or two would go unseen, so each gets a ring. Many show by themselves. */
function ringBadCells(canvas: HTMLCanvasElement, { values, rows, columns, paint }: HeatmapProps): void {
  const bad: number[] = [];
  for (let index = 0; index < rows * columns; index++) {
    if (!Number.isFinite(values[index]) && !paint?.(index) && bad.push(index) > MOST_RINGS) return;
  }
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  for (const index of bad) {
    const x = (((index % columns) + 0.5) * canvas.width) / columns;
    const y = ((Math.floor(index / columns) + 0.5) * canvas.height) / rows;
    context.beginPath();
    context.arc(x, y, RING_PIXELS * devicePixelRatio, 0, 2 * Math.PI);
    // On a wider dark ring, which sets it off from any colour of the scale.
    for (const [color, pixels] of [
      ["#000000", 4],
      [token(canvas, Number.isNaN(values[index]) ? "--nan" : "--inf"), 2],
    ] as const) {
      context.strokeStyle = color;
      context.lineWidth = pixels * devicePixelRatio;
      context.stroke();
    }
  }
}
