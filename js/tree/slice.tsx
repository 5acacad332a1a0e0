import { Button, ColorBar, formatNumber, Heatmap, Pending, Section, Select, useQuery } from "@kit";
import { useState } from "preact/hooks";

export interface Subject {
  key: string;
  dequantize: boolean;
}

/** A plane of a tensor: evenly spaced elements of all of it, and on a click every element around one. */
export function SliceMap({ subject, shape }: { subject: Subject; shape: number[] }) {
  const [wanted, setWanted] = useState<{ axes?: number[]; index?: number[]; zoom?: boolean }>({});
  const query = useQuery("inspector.slice", { ...subject, ...wanted });
  if (!query.data) {
    return (
      <Section title="Slice">
        <Pending query={query} />
      </Section>
    );
  }
  const {
    values,
    axes,
    index,
    steps,
    domain,
    shape: [rows, columns],
  } = query.data;
  const isSampled = steps[0] > 1 || steps[1] > 1;
  const scale = domain[0] < 0 && domain[0] === -domain[1] ? "diverging" : "sequential";
  const elementAt = (...cell: [number, number]) =>
    index.map((start, axis) =>
      axes.includes(axis) ? start + cell[axes.indexOf(axis)] * steps[axes.indexOf(axis)] : start,
    );
  const describe = (axis: number) => {
    const side = axes.indexOf(axis);
    if (side < 0) return index[axis];
    const count = side ? columns : rows;
    return steps[side] > 1 ? `::${steps[side]}` : count < shape[axis] ? `${index[axis]}:${index[axis] + count}` : ":";
  };
  const planes = shape.flatMap((_, a) =>
    shape.flatMap((_, b) => (a < b ? [[`${a},${b}`, `Axes ${a}, ${b}`] as const] : [])),
  );
  const fixed = wanted.index ?? index;

  const actions = (
    <>
      <code class="muted">[{shape.map((_, axis) => describe(axis)).join(", ")}]</code>
      {wanted.zoom && (
        <Button variant="quiet" onClick={() => setWanted({ ...wanted, zoom: false })}>
          Zoom out
        </Button>
      )}
    </>
  );
  return (
    <Section title="Slice" actions={actions}>
      <Heatmap
        label="Heatmap of a slice"
        {...{ values, rows, columns, domain, scale }}
        height={Math.min(128, rows * 24)}
        onSelect={
          isSampled || wanted.zoom
            ? (row, column) => setWanted({ axes, index: elementAt(row, column), zoom: true })
            : undefined
        }
        tooltip={(row, column) => (
          <code>
            [{elementAt(row, column).join(", ")}] = <b>{formatNumber(values[row * columns + column], 7)}</b>
          </code>
        )}
      />
      <div class="row small muted">
        <span class="grow">{isSampled && "Sampled: click to zoom"}</span>
        <ColorBar domain={domain} scale={scale} />
      </div>
      {shape.length > 2 && (
        <div class="row wrap small">
          <Select<string>
            label="Plane"
            value={axes.join()}
            options={planes}
            onChange={(plane) => setWanted({ axes: plane.split(",").map(Number) })}
          />
          {shape.map((size, axis) =>
            axes.includes(axis) || size === 1 ? null : (
              <label key={axis} class="muted">
                axis {axis}{" "}
                <input
                  type="number"
                  class="slice-index"
                  min={0}
                  max={size - 1}
                  value={fixed[axis]}
                  onInput={({ currentTarget: { valueAsNumber: at } }) =>
                    Number.isInteger(at) && setWanted({ ...wanted, index: fixed.with(axis, at) })
                  }
                />
              </label>
            ),
          )}
        </div>
      )}
    </Section>
  );
}
