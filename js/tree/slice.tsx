import { Button, ColorBar, formatValue, GoTo, Heatmap, Pending, Section, Select, useQuery } from "@kit";

export interface Subject {
  key: string;
  dequantize: boolean;
}

/** The part of a tensor to show. With `zoom`, it is every element around `index`. */
export interface Wanted {
  axes?: number[];
  index?: number[];
  zoom?: boolean;
}

interface SliceProps {
  subject: Subject;
  shape: number[];
  wanted: Wanted;
  setWanted(wanted: Wanted): void;
}

/** A plane of a tensor: evenly spaced elements of all of it, and on a click every element around one. */
export function SliceMap({ subject, shape, wanted, setWanted }: SliceProps) {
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
    shifts,
    digits,
    shape: [rows, columns],
  } = query.data;
  const isSampled = steps[0] > 1 || steps[1] > 1;
  const scale = domain[0] < 0 && domain[0] === -domain[1] ? "diverging" : "sequential";
  const elementAt = (...cell: [number, number]) =>
    index.map((start, axis) => {
      const side = axes.indexOf(axis);
      return side < 0 ? start : start + cell[side] * steps[side] + shifts[(cell[0] * columns + cell[1]) * 2 + side];
    });
  const readOut = (row: number, column: number) => (
    <code>
      [{elementAt(row, column).join(", ")}] ={" "}
      <b>{digits[row * columns + column] ?? formatValue(values[row * columns + column])}</b>
    </code>
  );
  const target = wanted.zoom && !query.loading ? wanted.index : undefined;
  const [down, across] = axes.map((axis) => (target && axis >= 0 ? target[axis] - index[axis] : 0));
  const selected: [number, number] | null =
    target && down >= 0 && down < rows && across >= 0 && across < columns ? [down, across] : null;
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
      {wanted.zoom && (rows < shape[axes[0]] || columns < shape[axes[1]]) && (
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
        {...{ values, rows, columns, domain, scale, selected }}
        height={Math.min(128, rows * 24)}
        onSelect={(row, column) => setWanted({ axes, index: elementAt(row, column), zoom: true })}
        tooltip={readOut}
      />
      <div class="row small muted">
        <span class="grow">{isSampled && "Sampled: click to zoom"}</span>
        <ColorBar domain={domain} scale={scale} />
      </div>
      {selected && (
        <div role="status" aria-label="Element">
          {readOut(...selected)}
        </div>
      )}
      {shape.length > 0 && <GoTo shape={shape} onGo={(index) => setWanted({ axes, index, zoom: true })} />}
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
