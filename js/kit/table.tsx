import type { ComponentChildren } from "preact";
import { useEffect, useId, useLayoutEffect, useRef, useState } from "preact/hooks";
import { Empty, Icon, Pending } from "./controls";
import type { Rows } from "./data";

export interface Column<Row> {
  title: string;
  /** Pixels, or a grid track such as "2fr". The default is "1fr". */
  width?: number | string;
  align?: "right";
  /** Its name in `Sort`, if it can be sorted by. */
  sort?: string;
  cell(row: Row, index: number): ComponentChildren;
}

export interface Sort {
  by: string;
  descending: boolean;
}

interface TableProps<Row> {
  label: string;
  columns: (Column<Row> | false)[];
  rows: Rows<Row>;
  /** The most pixels that the rows take. With `fill`, it takes them even for fewer rows. */
  height?: number;
  fill?: boolean;
  rowHeight?: number;
  empty?: ComponentChildren;
  sort?: Sort;
  onSort?(sort: Sort): void;
  isSelected?(row: Row): boolean;
  /** A click, Enter or Space. */
  onSelect?(row: Row, index: number): void;
  /** Moves the keyboard's cursor, and scrolls there, each time that it is a new object. */
  moveTo?: { index: number };
  onCursor?(row: Row, index: number): void;
  /** Returns true for a key that it handles. */
  onKey?(event: KeyboardEvent, row: Row, index: number): boolean;
  /** Makes it a tree. */
  nesting?(row: Row): { level: number; expanded?: boolean };
}

const OVERSCAN = 6;
const [NAME_WIDTH, TEXT_WIDTH, GAP] = [120, 72, 10];
const MAX_SCROLL_PIXELS = 8e6; // browsers cap an element's height

/** A grid that draws only the rows in view. It is one tab stop; the arrow keys move within it. */
export function Table<Row>(props: TableProps<Row>) {
  const { rows, height = 384, rowHeight = 24, sort, moveTo, onSelect } = props;
  const columns = props.columns.filter((column) => column !== false);
  const id = useId();
  const scroller = useRef<HTMLDivElement>(null);
  const [scrolled, setScrolled] = useState(0);
  const [wanted, setCursor] = useState(-1);
  const cursor = Math.min(wanted, rows.total - 1);

  const fullHeight = rows.total * rowHeight;
  const spacer = Math.min(fullHeight, MAX_SCROLL_PIXELS);
  const speed = fullHeight > spacer ? (fullHeight - height) / (spacer - height) : 1;
  const top = Math.min(scrolled, Math.max(0, spacer - height)) * speed;
  const first = Math.max(0, Math.floor(top / rowHeight) - OVERSCAN);
  const last = Math.min(rows.total, Math.ceil((top + height) / rowHeight) + OVERSCAN);
  const { want } = rows;
  useEffect(() => want?.(first, last), [want, first, last]);

  const move = (to: number) => {
    const index = Math.max(0, Math.min(rows.total - 1, to));
    setCursor(index);
    const shown = Math.min(index * rowHeight, Math.max(top, (index + 1) * rowHeight - height));
    if (scroller.current && shown !== top) scroller.current.scrollTop = shown / speed;
  };
  useLayoutEffect(() => moveTo && move(moveTo.index), [moveTo]);
  const current = rows.at(cursor);
  useEffect(() => {
    if (current) props.onCursor?.(current, cursor);
  }, [cursor, !current]);

  const onKeyDown = (event: KeyboardEvent) => {
    if (event.target !== event.currentTarget) return;
    const page = Math.floor(height / rowHeight) - 1;
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, Home: -Infinity, End: Infinity }[
      event.key
    ];
    if (current && props.onKey?.(event, current, cursor)) event.preventDefault();
    else if (step || event.key === "Enter" || event.key === " ") {
      event.preventDefault();
      if (step) move(cursor + step);
      else if (current) onSelect?.(current, cursor);
    }
  };

  const drawRow = (index: number) => {
    const row = rows.at(index);
    const nesting = row && props.nesting?.(row);
    const choose = (event: MouseEvent) => {
      // The second click of a double click would undo the first, or hit a row that has moved.
      if (event.detail > 1) return;
      setCursor(index);
      if (row) onSelect?.(row, index);
    };
    return (
      // biome-ignore lint/a11y/useKeyWithClickEvents: the grid handles the keys
      <div
        key={index}
        id={`${id}-${index}`}
        role="row"
        class={`table-row ${index === cursor ? "cursor" : ""} ${onSelect ? "clickable" : ""}`}
        style={{ top: index * rowHeight - top + top / speed, height: rowHeight }}
        aria-rowindex={index + 2}
        aria-selected={row && props.isSelected?.(row)}
        aria-level={nesting?.level}
        aria-expanded={nesting?.expanded}
        onClick={choose}
      >
        {columns.map((column) => (
          <div key={column.title} role="gridcell" class={column.align}>
            {row && column.cell(row, index)}
          </div>
        ))}
      </div>
    );
  };

  const drawTitle = ({ title, align, sort: by }: Column<Row>) => {
    const order = by && sort?.by === by ? (sort.descending ? "descending" : "ascending") : undefined;
    const descending = order ? order === "ascending" : align === "right";
    return (
      <div key={title} role="columnheader" class={align} aria-sort={order}>
        {by ? (
          <button type="button" onClick={() => props.onSort?.({ by, descending })}>
            {title}
            {order && <Icon name="chevron" />}
          </button>
        ) : (
          title
        )}
      </div>
    );
  };

  // In a narrow widget the table scrolls sideways, since a name that is cut to one letter says nothing.
  const named = columns.findIndex(({ width }) => typeof width !== "number");
  const least = columns.map(({ width }, at) =>
    typeof width === "number" ? width : at === named ? NAME_WIDTH : TEXT_WIDTH,
  );
  const tracks = columns.map(({ width = "1fr" }, at) =>
    typeof width === "number" ? `${width}px` : `minmax(${least[at]}px, ${width})`,
  );
  const leastWidth = least.reduce((sum, width) => sum + width + GAP, 6);
  const roles = {
    role: props.nesting ? "treegrid" : "grid",
    "aria-label": props.label,
    "aria-rowcount": rows.total + 1,
  } as const;
  const active = { "aria-activedescendant": cursor >= first && cursor < last ? `${id}-${cursor}` : undefined };
  return (
    <div class="table" style={{ "--columns": tracks.join(" "), "--least-width": `${leastWidth}px` }}>
      {/* biome-ignore lint/a11y/noStaticElementInteractions: its role is in `roles` */}
      <div
        {...roles}
        {...active}
        ref={scroller}
        class="table-scroller"
        tabIndex={0}
        aria-busy={rows.loading}
        style={{ [props.fill && rows.total ? "height" : "maxHeight"]: `calc(${height}px + var(--head-height))` }}
        onScroll={(event) => setScrolled(event.currentTarget.scrollTop)}
        onKeyDown={onKeyDown}
      >
        <div role="row" class="table-head">
          {columns.map(drawTitle)}
        </div>
        <div role="rowgroup" class="table-body" style={{ height: spacer }}>
          {Array.from({ length: Math.max(0, last - first) }, (_, offset) => drawRow(first + offset))}
        </div>
      </div>
      {!rows.data ? <Pending query={rows} /> : !rows.total && <Empty>{props.empty ?? "Nothing matches."}</Empty>}
    </div>
  );
}
