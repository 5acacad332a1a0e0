import { formatBytes, formatCount, formatPercent, kindColor, Tooltip, useCall, useQuery, useWidth } from "@kit";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { Cell } from "../messages/tree.generated";

const LEVEL_HEIGHT = 19;
const LEVELS = 4;
const LABEL_FROM_PIXELS = 28;

/** Where the bytes sit. It repeats the tree below it, which is the way in for a keyboard. */
export function Icicle({ picked, children }: { picked?: string; children: ComponentChildren }) {
  const call = useCall();
  const cells = useQuery("tree.icicle").data ?? [];
  const [frame, width] = useWidth();
  const [hovered, setHovered] = useState<Cell>();
  const top = (cell: Cell) => (cell.address.length - 1) * LEVEL_HEIGHT;
  const kinds = [...new Set(cells.map((cell) => cell.kind).filter(Boolean))].sort();
  const levels = Math.min(LEVELS, Math.max(1, ...cells.map((cell) => cell.address.length)));
  return (
    <div class="section">
      <div
        class="icicle"
        ref={frame}
        role="img"
        aria-label="Icicle of where the bytes sit"
        style={{ height: levels * LEVEL_HEIGHT }}
        onPointerLeave={() => setHovered(undefined)}
      >
        {cells.map((cell) => (
          <span
            key={cell.address.join()}
            aria-hidden="true"
            class={`icicle-cell ${cell.path === picked ? "picked" : ""}`}
            style={{
              left: `${cell.start * 100}%`,
              width: `${cell.width * 100}%`,
              top: top(cell),
              "--color": cell.kind ? kindColor(cell.kind) : "var(--border-strong)",
            }}
            onPointerEnter={() => setHovered(cell)}
            onClick={(event) =>
              event.detail < 2 && call("tree.pick", { address: cell.address, path: cell.path, reveal: true })
            }
          >
            {cell.width * width > LABEL_FROM_PIXELS && cell.label + (cell.repeats > 1 ? ` ×${cell.repeats}` : "")}
          </span>
        ))}
        {hovered && (
          <Tooltip x={(hovered.start + hovered.width / 2) * width} y={top(hovered) + 4} width={width}>
            <div class="mono">{hovered.path}</div>
            <b>{formatBytes(hovered.nbytes)}</b> · {formatPercent(hovered.width)} of the bytes ·{" "}
            {formatCount(hovered.params)} parameters
          </Tooltip>
        )}
      </div>
      <div class="row wrap small">
        {kinds.map((kind) => (
          <span key={kind} class="muted">
            <span class="swatch" style={{ background: kindColor(kind) }} /> {kind}
          </span>
        ))}
        <span class="grow" />
        {children}
      </div>
    </div>
  );
}
