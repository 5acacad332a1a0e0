import { useState } from "preact/hooks";
import { counted, digitsToTell, formatNumber } from "./format";
import { Tooltip, useWidth } from "./surface";

interface HistogramProps {
  label: string;
  counts: ArrayLike<number>;
  /** One more than there are counts. */
  edges: ArrayLike<number>;
  log?: boolean;
  height?: number;
}

export function Histogram({ label, counts, edges, log = false, height = 72 }: HistogramProps) {
  const [ref, width] = useWidth();
  const [hovered, setHovered] = useState(-1);
  const heights = Array.from(counts, (count) => (log ? Math.log1p(count) : count));
  const tallest = Math.max(...heights) || 1;
  const [low, high] = [edges[0], edges[counts.length]];
  const digits = digitsToTell(low, edges[1]);
  const zero = -low / (high - low);
  return (
    <div class="histogram" ref={ref}>
      <div
        class="histogram-bars"
        role="img"
        aria-label={label}
        style={{ height }}
        onPointerLeave={() => setHovered(-1)}
      >
        {heights.map((size, bin) => (
          <span key={bin} onPointerEnter={() => setHovered(bin)}>
            {size > 0 && <span style={{ height: `${(100 * size) / tallest}%` }} />}
          </span>
        ))}
      </div>
      <div class="axis">
        <span>{formatNumber(low, digits)}</span>
        {zero > 0.2 && zero < 0.8 && (
          <span class="axis-zero" style={{ left: `${zero * 100}%` }}>
            0
          </span>
        )}
        <span>{formatNumber(high, digits)}</span>
      </div>
      {hovered >= 0 && hovered < counts.length && (
        <Tooltip x={((hovered + 0.5) / counts.length) * width} y={0} width={width}>
          {formatNumber(edges[hovered], digits)} to {formatNumber(edges[hovered + 1], digits)}:{" "}
          <b>{counted(counts[hovered], "value")}</b>
        </Tooltip>
      )}
    </div>
  );
}
