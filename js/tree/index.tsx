import {
  Badge,
  Button,
  CopyButton,
  copyText,
  formatBytes,
  formatCount,
  formatInteger,
  formatShape,
  Icon,
  kindColor,
  type PanelDefinition,
  ShareBar,
  Table,
  useCall,
  useFilter,
  useRows,
  useSetting,
  useShell,
  useWidth,
} from "@kit";
import { useEffect, useState } from "preact/hooks";
import type { TreeRow } from "../messages/tree.generated";
import { Icicle } from "./icicle";
import { Inspector } from "./inspector";
import styles from "./tree.css";

const SIDE_BY_SIDE_FROM = 880;
const INSPECTOR_WIDTH = 346;
const ALL_COLUMNS_FROM = 760;

function Tree() {
  const call = useCall();
  const isSaved = useShell().source.connection === "saved";
  const [frame, width] = useWidth();
  const rows = useRows("tree.rows");
  const picked = useFilter<string>("module");
  const [by] = useSetting("tree", "sort_by");
  const [descending] = useSetting("tree", "descending");
  const [fold, setFold] = useSetting("tree", "fold");
  const [moveTo, setMoveTo] = useState<{ index: number }>();
  const { focus: [moves, focused] = [0, null], key = null, params: whole = 0 } = rows.data ?? {};
  useEffect(() => {
    if (focused !== null) setMoveTo({ index: focused });
  }, [moves]);

  const toggle = ({ address, path }: TreeRow) => call("tree.toggle", { address, path });
  const onKey = (event: KeyboardEvent, row: TreeRow, index: number) => {
    if (event.key === "ArrowRight") {
      if (row.open === false) toggle(row);
      else if (row.open) setMoveTo({ index: index + 1 });
    } else if (event.key === "ArrowLeft") {
      if (row.open) toggle(row);
      else if (row.parent >= 0) setMoveTo({ index: row.parent });
    } else if (event.key === "c" && !event.altKey) copyText(row.example);
    else if (event.key === "Escape" && key !== null) call("tree.inspect", { key: null });
    else if (event.key === "Escape" && picked !== undefined) call("header.clear", { facets: ["module"] });
    else return false;
    return true;
  };

  const isBeside = key !== null && width >= SIDE_BY_SIDE_FROM;
  const isWide = width - (isBeside ? INSPECTOR_WIDTH : 0) >= ALL_COLUMNS_FROM;
  return (
    <div class="stack tree" ref={frame}>
      <Icicle picked={key ?? picked}>
        {!isSaved && (
          <Button variant="quiet" pressed={fold} title="Show equal blocks as one row" onClick={() => setFold(!fold)}>
            Fold repeats
          </Button>
        )}
        <Button variant="quiet" onClick={() => call("tree.expand", { everything: true })}>
          Expand
        </Button>
        <Button variant="quiet" onClick={() => call("tree.expand", { everything: false })}>
          Collapse
        </Button>
      </Icicle>
      <div class={isBeside ? "tree-beside" : "stack"}>
        <Table
          label="Tensors"
          rows={rows}
          height={432}
          fill={isBeside}
          sort={{ by, descending }}
          onSort={(sort) => call("tree.sort", { ...sort })}
          nesting={(row) => ({ level: row.address.length, expanded: row.open ?? undefined })}
          isSelected={(row) => (row.key === null ? row.path === picked : row.key === key)}
          onSelect={({ address, path }) => call("tree.pick", { address, path })}
          onKey={onKey}
          moveTo={moveTo}
          columns={[
            {
              title: "Name",
              sort: "name",
              cell: (row) => <Name row={row} withShape={!isWide} onToggle={() => toggle(row)} />,
            },
            isWide && { title: "Shape", width: 130, cell: (row) => <Shape row={row} /> },
            isWide && {
              title: "Dtype",
              width: 72,
              cell: ({ dtype }) => (
                <span class="mono muted" title={dtype}>
                  {dtype}
                </span>
              ),
            },
            isWide && {
              title: "Tensors",
              sort: "tensors",
              width: 60,
              align: "right",
              cell: (row) => row.key === null && formatInteger(row.tensors),
            },
            {
              title: "Params",
              sort: "params",
              width: 58,
              align: "right",
              cell: ({ params }) => <span title={formatInteger(params)}>{formatCount(params)}</span>,
            },
            {
              title: "Share",
              width: isWide ? 130 : 92,
              cell: (row) => <ShareBar share={row.params / (whole || 1)} color={row.kind && kindColor(row.kind)} />,
            },
            { title: "Size", sort: "nbytes", width: 56, align: "right", cell: ({ nbytes }) => formatBytes(nbytes) },
          ]}
        />
        {key !== null && <Inspector key={key} tensorKey={key} />}
      </div>
    </div>
  );
}

function Name({ row, withShape, onToggle }: { row: TreeRow; withShape: boolean; onToggle(): void }) {
  const texts = row.badges.map(([label, , count]) => (row.key === null ? `${formatInteger(count)} ${label}` : label));
  const badges = texts.map((text, index) => (
    <Badge key={text} tone={row.badges[index][1]}>
      {text}
    </Badge>
  ));
  const copies = row.shape ? row.tensors : row.repeats;
  const toggle = (event: Event) => {
    event.stopPropagation();
    onToggle();
  };
  return (
    <div class="tree-name" style={{ "--depth": row.address.length - 1 }}>
      {/* The arrow keys do for the keyboard what this does for the pointer. */}
      <span
        class={`tree-arrow ${row.open ? "open" : ""}`}
        aria-hidden="true"
        onClick={row.open === null ? undefined : toggle}
      >
        {row.open !== null && <Icon name="chevron" />}
      </span>
      <span class="mono clip" title={row.path}>
        {row.label}
      </span>
      {copies > 1 && <Badge tone={row.repeats > 1 ? "info" : "neutral"}>×{formatInteger(copies)}</Badge>}
      {row.parameter && (
        <span class="mono muted clip tree-parameter" title={row.parameter}>
          {row.parameter}
        </span>
      )}
      {row.tied_to && <Badge title={`Tied to ${row.tied_to}`}>tied</Badge>}
      {row.quantization && <Badge>{row.quantization}</Badge>}
      {row.helper_of && <Badge title={`Part of ${row.helper_of}`}>helper</Badge>}
      {badges[0]}
      <span class="tree-more" title={texts.join(", ")}>
        {badges.slice(1)}
      </span>
      <span class="tree-copy">
        <CopyButton
          text={row.example}
          title={`Copy ${row.example === row.path ? "" : "the first "}${row.shape ? "key" : "path"}`}
        />
      </span>
      {withShape && <Shape row={row} />}
    </div>
  );
}

function Shape({ row: { shape } }: { row: TreeRow }) {
  return shape ? (
    <span class="mono muted tree-shape" title={formatShape(shape)}>
      {shape.join("×") || "scalar"}
    </span>
  ) : null;
}

export default { Component: Tree, styles } satisfies PanelDefinition;
