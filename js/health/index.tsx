import {
  Badge,
  Button,
  type Column,
  counted,
  formatInteger,
  formatNumber,
  Notice,
  type PanelDefinition,
  Pending,
  Segmented,
  type Sort,
  Table,
  type Tone,
  useCall,
  useFilter,
  useJob,
  useQuery,
  useRows,
  useShell,
  useWidth,
} from "@kit";
import { useState } from "preact/hooks";
import type { FindingRow, StatisticsRow, UnjudgedRow } from "../messages/health.generated";
import { CountChip, Key, Start, useIsLive } from "./shared";
import styles from "./shared.css";

type Figure = Exclude<keyof StatisticsRow, "key">;
type Listing = "findings" | "statistics" | "unjudged";

const toneOf = (severity: FindingRow["severity"]): Tone => (severity === "note" ? "neutral" : severity);

function Health() {
  const call = useCall();
  const job = useJob("health", "scan");
  const summary = useQuery("health.summary");
  const picked = useFilter<string>("finding");
  const [chosen, setChosen] = useState<Listing>();
  const isLive = useIsLive();
  const scan = () => call("health.scan");

  const { data } = summary;
  if (!data) return <Pending query={summary} />;
  const { verdict } = data;
  if (!verdict) {
    return (
      <Start unread={data} job={job} start={scan} label={data.stage} action="Scan">
        A scan finds NaNs, infinities, dead or duplicated weights, odd scales and float16 overflows.
      </Start>
    );
  }
  const shown = chosen ?? (verdict.has_alarms ? "findings" : "statistics");
  const listings: [Listing, string][] = [
    ["findings", "Findings"],
    ["statistics", "Statistics"],
  ];
  if (verdict.unjudged || shown === "unjudged") listings.push(["unjudged", "Not judged"]);
  const pick = (finding: string) => {
    setChosen("findings");
    call("health.pick", { finding });
  };
  return (
    <div class="stack">
      <Notice tone={verdict.tone}>
        {verdict.sentence}{" "}
        <span class="muted">
          {counted(verdict.scanned, "tensor")} scanned
          {verdict.moments > 0 && `, and ${counted(verdict.moments, "entry", "entries")} of the optimizer`}.
          {verdict.unjudged > 0 && ` The scale of ${counted(verdict.unjudged, "tensor")} was not judged.`}
        </span>
      </Notice>
      <div class="row wrap">
        <Segmented label="Show" value={shown} onChange={setChosen} options={listings} />
        {verdict.kinds.map(({ finding, label, count, severity }) => (
          <CountChip
            key={finding}
            label={label}
            count={count}
            tone={toneOf(severity)}
            pressed={picked === finding}
            onClick={isLive ? () => pick(finding) : undefined}
          />
        ))}
        <span class="grow" />
        {isLive && <Button onClick={scan}>Scan again</Button>}
      </div>
      {shown === "findings" ? <Findings /> : shown === "statistics" ? <StatisticsTable /> : <Unjudged />}
    </div>
  );
}

function Explained({ name, text }: { name: string; text: string }) {
  return (
    <>
      <Key name={name} />
      <div class="muted clip" title={text}>
        {text}
      </div>
    </>
  );
}

const FINDING_COLUMNS: Column<FindingRow>[] = [
  {
    title: "Finding",
    width: 112,
    cell: ({ severity, label }) => (
      <Badge tone={toneOf(severity)} title={severity}>
        {severity === "note" ? `note: ${label}` : label}
      </Badge>
    ),
  },
  { title: "Tensor", cell: ({ key, message }) => <Explained name={key} text={message} /> },
];

function Findings() {
  const { showTensor } = useShell();
  return (
    <Table<FindingRow>
      label="Findings"
      columns={FINDING_COLUMNS}
      rows={useRows("health.rows")}
      rowHeight={42}
      height={336}
      onSelect={showTensor && ((row) => row.opens && showTensor(row.opens))}
      empty="No findings among the selected tensors."
    />
  );
}

function Unjudged() {
  const { showTensor } = useShell();
  return (
    <>
      <p class="muted">These were checked for NaN and infinity, but a wrong scale in them would raise no alarm.</p>
      <Table<UnjudgedRow>
        label="Not judged"
        columns={[{ title: "Tensor", cell: ({ key, reason }) => <Explained name={key} text={reason} /> }]}
        rows={useRows("health.unjudged")}
        rowHeight={42}
        height={294}
        onSelect={showTensor && ((row) => showTensor(row.key))}
      />
    </>
  );
}

function countColumn(title: string, figure: Figure, width: number, alarming: boolean): Column<StatisticsRow> {
  const style = (count: number) => (!count ? "muted" : alarming ? "text-error" : "");
  const cell = (row: StatisticsRow) => <span class={style(row[figure])}>{formatInteger(row[figure])}</span>;
  return { title, width, align: "right", sort: figure, cell };
}

function figureColumn(title: string, figure: Figure): Column<StatisticsRow> {
  return { title, width: 58, align: "right", sort: figure, cell: (row) => formatNumber(row[figure], 3) };
}

const ALL_COLUMNS_WIDTH = 820;

const statisticsColumns = (isWide: boolean): (Column<StatisticsRow> | false)[] => [
  { title: "Tensor", cell: ({ key }) => <Key name={key} /> },
  countColumn("NaN", "nan", 52, true),
  countColumn("Inf", "inf", 44, true),
  isWide && countColumn("Zeros", "zero", 62, false),
  figureColumn("Min", "min"),
  figureColumn("Max", "max"),
  figureColumn("Mean", "mean"),
  figureColumn("Std", "std"),
  isWide && figureColumn("Norm", "norm"),
];

function StatisticsTable() {
  const { showTensor } = useShell();
  const [sort, setSort] = useState<Sort>({ by: "", descending: false });
  const [ref, width] = useWidth();
  const isLive = useIsLive();
  const columns = statisticsColumns(width >= ALL_COLUMNS_WIDTH);
  return (
    <div ref={ref}>
      <Table<StatisticsRow>
        label="Statistics"
        columns={isLive ? columns : columns.map((column) => column && { ...column, sort: undefined })}
        rows={useRows("health.statistics", { ...sort })}
        height={336}
        sort={sort}
        onSort={setSort}
        onSelect={showTensor && ((row) => showTensor(row.key))}
      />
    </div>
  );
}

function InspectorSection({ tensorKey }: { tensorKey: string }) {
  const { data = [] } = useQuery("health.tensor", { key: tensorKey });
  return (
    <>
      {data
        .filter(({ opens }) => opens === tensorKey)
        .map(({ key, label, severity, message }) => (
          <Notice key={key + label} tone={toneOf(severity)}>
            {key !== tensorKey && `${key}: `}
            {message}
          </Notice>
        ))}
    </>
  );
}

export default { Component: Health, styles, InspectorSection } satisfies PanelDefinition;
