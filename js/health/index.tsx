import {
  Badge,
  Button,
  type Column,
  counted,
  formatInteger,
  formatNumber,
  JobProgress,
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
import { CountChip, Key, Start, type Unread, useIsLive } from "./shared";
import styles from "./shared.css";

type Severity = "error" | "warning" | "note";

interface Finding {
  key: string;
  label: string;
  severity: Severity;
  message: string;
}

interface Scanned {
  scanned: number;
  sentence: string;
  tone: Tone;
  kinds: { finding: string; label: string; count: number; severity: Severity }[];
}

type Figure = "nan" | "inf" | "zero" | "min" | "max" | "mean" | "std" | "norm";
type Statistics = { key: string } & Record<Figure, number>;

const toneOf = (severity: Severity): Tone => (severity === "note" ? "neutral" : severity);

function Health() {
  const call = useCall();
  const job = useJob("health", "scan");
  const summary = useQuery<Scanned | Unread>("health.summary");
  const picked = useFilter<string>("finding");
  const [chosen, setChosen] = useState<"findings" | "statistics">();
  const isLive = useIsLive();
  const scan = () => call("health.scan");

  const { data } = summary;
  if (!data) return <Pending query={summary} />;
  if (!("scanned" in data)) {
    return (
      <Start unread={data} job={job} start={scan} label="Scanning" action="Scan">
        A scan finds NaNs, infinities, dead or duplicated weights, odd scales and float16 overflows.
      </Start>
    );
  }
  const shown = chosen ?? (data.tone === "ok" ? "statistics" : "findings");
  const pick = (finding: string) => {
    setChosen("findings");
    call("health.pick", { finding });
  };
  return (
    <div class="stack">
      <JobProgress job={job} label="Scanning" />
      <Notice tone={data.tone}>
        {data.sentence} <span class="muted">{counted(data.scanned, "tensor")} scanned.</span>
      </Notice>
      <div class="row wrap">
        <Segmented<typeof shown>
          label="Show"
          value={shown}
          onChange={setChosen}
          options={[
            ["findings", "Findings"],
            ["statistics", "Statistics"],
          ]}
        />
        {data.kinds.map(({ finding, label, count, severity }) => (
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
        {isLive && (
          <Button onClick={scan} disabled={job.state === "running"}>
            Scan again
          </Button>
        )}
      </div>
      {shown === "findings" ? <Findings /> : <StatisticsTable />}
    </div>
  );
}

const FINDING_COLUMNS: Column<Finding>[] = [
  {
    title: "Finding",
    width: 112,
    cell: ({ severity, label }) => (
      <Badge tone={toneOf(severity)} title={severity}>
        {severity === "note" ? `note: ${label}` : label}
      </Badge>
    ),
  },
  {
    title: "Tensor",
    cell: ({ key, message }) => (
      <>
        <Key name={key} />
        <div class="muted clip" title={message}>
          {message}
        </div>
      </>
    ),
  },
];

function Findings() {
  const { showTensor } = useShell();
  return (
    <Table<Finding>
      label="Findings"
      columns={FINDING_COLUMNS}
      rows={useRows<Finding>("health.rows")}
      rowHeight={42}
      height={336}
      onSelect={showTensor && ((row) => showTensor(row.key))}
      empty="No findings among the selected tensors."
    />
  );
}

function countColumn(title: string, figure: Figure, width: number, alarming: boolean): Column<Statistics> {
  const style = (count: number) => (!count ? "muted" : alarming ? "text-error" : "");
  const cell = (row: Statistics) => <span class={style(row[figure])}>{formatInteger(row[figure])}</span>;
  return { title, width, align: "right", sort: figure, cell };
}

function figureColumn(title: string, figure: Figure): Column<Statistics> {
  return { title, width: 58, align: "right", sort: figure, cell: (row) => formatNumber(row[figure], 3) };
}

const ALL_COLUMNS_WIDTH = 820;

const statisticsColumns = (isWide: boolean): (Column<Statistics> | false)[] => [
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
      <Table<Statistics>
        label="Statistics"
        columns={isLive ? columns : columns.map((column) => column && { ...column, sort: undefined })}
        rows={useRows<Statistics>("health.statistics", { ...sort })}
        height={336}
        sort={sort}
        onSort={setSort}
        onSelect={showTensor && ((row) => showTensor(row.key))}
      />
    </div>
  );
}

function InspectorSection({ tensorKey }: { tensorKey: string }) {
  const { data = [] } = useQuery<Finding[]>("health.tensor", { key: tensorKey });
  return (
    <>
      {data
        .filter(({ key }) => key === tensorKey)
        .map(({ label, severity, message }) => (
          <Notice key={label} tone={toneOf(severity)}>
            {message}
          </Notice>
        ))}
    </>
  );
}

export default { Component: Health, styles, InspectorSection } satisfies PanelDefinition;
