import {
  Badge,
  type Column,
  counted,
  Facts,
  formatBytes,
  formatInteger,
  formatShape,
  Notice,
  type PanelDefinition,
  Pending,
  Segmented,
  Table,
  useCall,
  useFilter,
  useQuery,
  useRows,
} from "@kit";
import { useState } from "preact/hooks";
import { CountChip, Key, useIsLive } from "../health/shared";
import styles from "../health/shared.css";
import type { Checked, Dimension, Layout } from "../messages/layout.generated";

const formatStrides = (strides: number[]) => `(${strides.join(", ")})`;
const toneOf = (layout: string) => (layout === "contiguous" ? "neutral" : "info");
const Mono = ({ text, style = "" }: { text: string; style?: string }) => (
  <span class={`mono ${style}`} title={text}>
    {text}
  </span>
);

function LayoutTab() {
  const call = useCall();
  const summary = useQuery("layout.summary");
  const picked = useFilter<string>("layout");
  const [chosen, setChosen] = useState<"strides" | "dimensions">();
  const { data } = summary;
  if (!data) return <Pending query={summary} />;

  const { checks, mismatches } = data;
  const shown = chosen ?? (mismatches ? "dimensions" : "strides");
  const sizes = mismatches
    ? `${formatInteger(mismatches)} of ${counted(checks, "check")} of dimensions ${mismatches === 1 ? "fails" : "fail"}.`
    : checks
      ? "Dimensions agree with the file's own values."
      : "";
  return (
    <div class="stack">
      <Notice tone={mismatches ? "warning" : data.views ? "info" : "ok"}>
        {data.sentence} {sizes} {data.blame && <p>{data.blame}</p>}
      </Notice>
      <div class="row wrap">
        <Segmented<typeof shown>
          label="Show"
          value={shown}
          onChange={setChosen}
          options={[
            ["strides", "Strides"],
            ["dimensions", "Dimensions"],
          ]}
        />
        {shown === "strides" &&
          data.layouts.map(([layout, count]) => (
            <CountChip
              key={layout}
              label={layout}
              count={count}
              tone={toneOf(layout)}
              pressed={picked === layout}
              onClick={() => call("header.pick", { column: "layout", value: layout })}
            />
          ))}
      </div>
      {shown === "strides" ? <Strides /> : <Dimensions />}
    </div>
  );
}

const STRIDE_COLUMNS: Column<Layout>[] = [
  { title: "Tensor", width: "2fr", cell: ({ key }) => <Key name={key} /> },
  { title: "Shape", cell: ({ shape }) => <Mono text={formatShape(shape)} /> },
  {
    title: "Strides",
    cell: ({ stride, layout }) => (
      <Mono text={formatStrides(stride)} style={layout === "contiguous" ? "" : "text-info"} />
    ),
  },
  { title: "Expected", cell: (row) => <Mono text={formatStrides(row.expected_stride)} style="muted" /> },
  { title: "Offset", width: 60, align: "right", cell: ({ offset }) => formatInteger(offset) },
  {
    title: "Verdict",
    width: 130,
    cell: ({ layout, verdict, note }) => (
      <>
        <Badge tone={toneOf(layout)} title={verdict}>
          {verdict.startsWith("stored as") ? verdict : layout}
        </Badge>{" "}
        {note && (
          <Badge tone="warning" title={note}>
            drags
          </Badge>
        )}
      </>
    ),
  },
];

function Strides() {
  const rows = useRows("layout.rows");
  const isLive = useIsLive();
  const [chosen, choose] = useState<Layout>();
  const row = chosen ?? rows.at(0);
  const key = row?.key;
  const checked = useQuery("layout.tensor", key === undefined ? null : { key });
  return (
    <>
      <Table<Layout>
        label="Strides"
        columns={STRIDE_COLUMNS}
        rows={rows}
        height={240}
        isSelected={(each) => each.key === key}
        onSelect={choose}
        onCursor={choose}
      />
      {isLive && checked.error && <Notice tone="error">{checked.error}</Notice>}
      {row && (
        <div class="checks-detail">
          {/* A saved page holds the check of C indexing only for the first few views. */}
          <Verdict tensor={checked.data?.rows[0] ?? row} check={checked.data} isNamed />
        </div>
      )}
    </>
  );
}

function Verdict({ tensor, check, isNamed }: { tensor: Layout; check?: Checked; isNamed?: boolean }) {
  const indexing = <span class={check?.c_safe ? "" : "text-error"}>{check?.c_check}</span>;
  const storage = tensor.note ? <span class="text-warning">{tensor.note}</span> : formatBytes(tensor.storage_nbytes);
  const facts: Parameters<typeof Facts>[0]["facts"] = [
    ["Verdict", tensor.verdict],
    ["Storage", storage],
  ];
  if (check?.c_check) facts.splice(1, 0, ["C indexing", indexing]);
  return <Facts facts={isNamed ? [["Tensor", <Mono text={tensor.key} />], ...facts] : facts} />;
}

const DIMENSION_COLUMNS: Column<Dimension>[] = [
  {
    title: "Result",
    width: 68,
    cell: ({ ok }) => <Badge tone={ok ? "ok" : "warning"}>{ok ? "agrees" : "mismatch"}</Badge>,
  },
  {
    title: "Tensors",
    width: "2fr",
    cell: ({ tensors, count }) => (
      <div class="row">
        <Key name={tensors} />
        {count > 1 && <span class="muted">×{formatInteger(count)}</span>}
      </div>
    ),
  },
  { title: "Check", width: "3fr", cell: ({ message }) => <span title={message}>{message}</span> },
];

function Dimensions() {
  return (
    <Table
      label="Dimensions"
      columns={DIMENSION_COLUMNS}
      rows={useRows("layout.dimensions")}
      height={336}
      empty="Nothing to check: the file has no adapter, and no stated size such as hidden_size applies to its tensors."
    />
  );
}

function InspectorSection({ tensorKey }: { tensorKey: string }) {
  const { data } = useQuery("layout.tensor", { key: tensorKey });
  const tensor = data?.rows[0];
  const isOdd = tensor?.key === tensorKey && (tensor.layout !== "contiguous" || tensor.note);
  return isOdd ? <Verdict tensor={tensor} check={data} /> : null;
}

export default { Component: LayoutTab, styles, InspectorSection } satisfies PanelDefinition;
