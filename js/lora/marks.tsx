import { token, useShell, useWidth } from "@kit";
import { useEffect, useRef } from "preact/hooks";
import type { Picture } from "./grid";

/** Each flag has a shape of its own, in a box from -4 to 4, so that colour is never the only sign. */
const MARKS: Record<string, { path: string; color: string }> = {
  "non-finite": { path: "M-3 -3L3 3M3 -3L-3 3", color: "--error" },
  incomplete: { path: "M-3 -3H3V3H-3Z", color: "--error" },
  outlier: { path: "M0 -3.5L3.5 3H-3.5Z", color: "--warning" },
  dead: { path: "M3 0A3 3 0 1 0 -3 0A3 3 0 1 0 3 0", color: "--text" },
  untrained: { path: "M-3 0H3", color: "--muted" },
};
const MARK_PIXELS = 12;

export function MarkIcon({ flag }: { flag: string }) {
  return (
    <svg class="lora-mark" viewBox="-5 -5 10 10" aria-hidden="true">
      <path d={MARKS[flag].path} style={{ stroke: `var(${MARKS[flag].color})` }} />
    </svg>
  );
}

/** A layer over the heatmap. A mark keeps its size however small the cells are. */
export function Marks({ picture, height }: { picture: Picture; height: number }) {
  const [frame, width] = useWidth();
  const canvas = useRef<HTMLCanvasElement>(null);
  const { theme } = useShell();
  useEffect(() => {
    if (canvas.current && width) draw(canvas.current, picture, width, height);
  }, [picture.flags, width, height, theme]);
  return (
    <div class="lora-marks" ref={frame}>
      <canvas ref={canvas} />
    </div>
  );
}

function draw(canvas: HTMLCanvasElement, picture: Picture, width: number, height: number): void {
  const { flags } = picture;
  const columns = picture.columns.length;
  const [cellWidth, cellHeight] = [width / columns, height / picture.rows.length];
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  context.scale(devicePixelRatio, devicePixelRatio);
  context.lineCap = context.lineJoin = "round";
  const background = token(canvas, "--background");

  // The worst flag is drawn last, on top. Where cells are smaller than a mark, neighbours share one.
  for (let code = picture.flag_names.length; code > 0; code--) {
    const mark = MARKS[picture.flag_names[code - 1]];
    const [shape, shapes, taken] = [new Path2D(mark.path), new Path2D(), new Set<number>()];
    const inside = (place: number, size: number) => Math.max(5, Math.min(size - 5, place));
    for (let index = 0; index < flags.length; index++) {
      if (flags[index] !== code) continue;
      const x = inside(((index % columns) + 0.5) * cellWidth, width);
      const y = inside((Math.floor(index / columns) + 0.5) * cellHeight, height);
      const spot = Math.floor(y / MARK_PIXELS) * width + Math.floor(x / MARK_PIXELS);
      if (taken.has(spot)) continue;
      taken.add(spot);
      shapes.addPath(shape, { e: x, f: y });
    }
    for (const [color, lineWidth] of [
      [background, 4.5],
      [token(canvas, mark.color), 1.6],
    ] as const) {
      Object.assign(context, { strokeStyle: color, lineWidth });
      context.stroke(shapes);
    }
  }
}
