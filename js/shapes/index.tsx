import {
  counted,
  formatBytes,
  formatCount,
  formatInteger,
  formatPercent,
  formatShape,
  type PanelDefinition,
  Segmented,
  ShareBar,
  Table,
  useCall,
  useFilter,
  useRows,
  useSetting,
} from "@kit";

const RANKINGS = [
  ["count", "Count"],
  ["nbytes", "Bytes"],
] as const;

function Shapes() {
  const call = useCall();
  const [rankBy, setRankBy] = useSetting("shapes", "rank_by");
  const picked = useFilter<number[]>("shape")?.join();
  const rows = useRows("shapes.rows");
  const largest = rows.data?.largest || 1;
  return (
    <div class="stack">
      <div class="row">
        <span class="muted">Rank by</span>
        <Segmented label="Rank by" value={rankBy} options={RANKINGS} onChange={setRankBy} />
        <span class="grow" />
        <span class="muted">{counted(rows.total, "shape")}</span>
      </div>
      <Table
        label="Shapes"
        rows={rows}
        isSelected={({ shape }) => shape.join() === picked}
        onSelect={({ shape }) => call("header.pick", { column: "shape", value: shape })}
        columns={[
          {
            title: "Shape",
            width: 160,
            cell: ({ shape }) => (
              <span class="mono" title={formatShape(shape)}>
                {formatShape(shape)}
              </span>
            ),
          },
          {
            title: rankBy === "count" ? "Share of tensors" : "Share of bytes",
            width: "3fr",
            cell: ({ share }) => <ShareBar share={share / largest} text={formatPercent(share)} />,
          },
          { title: "Tensors", width: 52, align: "right", cell: ({ count }) => formatInteger(count) },
          { title: "Params", width: 54, align: "right", cell: ({ params }) => formatCount(params) },
          { title: "Size", width: 58, align: "right", cell: ({ nbytes }) => formatBytes(nbytes) },
          {
            title: "Examples",
            width: "4fr",
            cell: ({ examples }) => (
              <div class="mono muted clip" title={examples.join("\n")}>
                {examples.join(", ")}
              </div>
            ),
          },
        ]}
      />
    </div>
  );
}

export default { Component: Shapes } satisfies PanelDefinition;
