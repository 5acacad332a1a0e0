import {
  Badge,
  counted,
  formatBytes,
  formatCount,
  formatInteger,
  kindColor,
  localRows,
  Notice,
  type PanelDefinition,
  Pending,
  Section,
  ShareBar,
  Stat,
  Table,
  useCall,
  useFilter,
  useQuery,
  useRows,
  useShell,
} from "@kit";
import type { FileRow, Part } from "../messages/overview.generated";
import styles from "./overview.css";

function Overview() {
  const { selected, problems, groups } = useShell().state.header;
  const query = useQuery("overview.summary");
  if (!query.data) return <Pending query={query} />;
  const summary = query.data;
  const notes = [
    selected.tied && `${formatInteger(selected.tied)} tied, counted once`,
    summary.quantized && `${formatInteger(summary.quantized)} quantized`,
    groups.length > 1 && `in 1 of ${groups.length} groups`,
  ];
  return (
    <div class="stack">
      {problems > 0 && (
        <div class="overview-problems" role="group" aria-label="Problems" tabIndex={0}>
          {summary.problems.map((problem) => (
            <Notice key={problem} tone="warning">
              {problem}
            </Notice>
          ))}
          {problems > summary.problems.length && <span class="muted">The rest are in checkpoint.problems.</span>}
        </div>
      )}
      <div class="stats">
        <Stat
          label={selected.unit[0].toUpperCase() + selected.unit.slice(1)}
          detail={
            formatInteger(selected.params) +
            (selected.masks ? `, of which ${formatCount(selected.masks)} are masks` : "")
          }
        >
          {formatCount(selected.params)}
        </Stat>
        <Stat label="Tensors" detail={notes.filter(Boolean).join(" · ") || counted(summary.dtype.length, "dtype")}>
          {formatInteger(selected.tensors)}
        </Stat>
        <Stat label="Size" detail={counted(selected.nbytes, "byte")}>
          {formatBytes(selected.nbytes)}
        </Stat>
        <Stat label="Files" detail={summary.formats.join(", ") || "in memory"}>
          {formatInteger(summary.files)}
        </Stat>
      </div>
      <div class="overview-columns">
        <div class="stack">
          <Breakdown by="kind" title="Layer kind" parts={summary.kind} />
          <Breakdown by="dtype" title="Dtype" parts={summary.dtype} />
        </div>
        <div class="stack">
          {summary.files > 0 && <Files />}
          <Metadata />
        </div>
      </div>
    </div>
  );
}

function Breakdown({ by, title, parts }: { by: "kind" | "dtype"; title: string; parts: Part[] }) {
  const call = useCall();
  const picked = useFilter<string>(by);
  const color = (part: Part) => (by === "kind" ? kindColor(part.name) : undefined);
  return (
    <Section title={`By ${title.toLowerCase()}`}>
      <Table
        label={`By ${title.toLowerCase()}`}
        rows={localRows(parts)}
        height={192}
        isSelected={(part) => part.name === picked}
        onSelect={(part) => call("header.pick", { column: by, value: part.name })}
        columns={[
          { title, width: 104, cell: (part) => <span class={by === "dtype" ? "mono" : ""}>{part.name}</span> },
          { title: "Share", cell: (part) => <ShareBar share={part.share} color={color(part)} /> },
          { title: "Tensors", width: 52, align: "right", cell: (part) => formatInteger(part.tensors) },
          { title: "Params", width: 54, align: "right", cell: (part) => formatCount(part.params) },
          { title: "Size", width: 58, align: "right", cell: (part) => formatBytes(part.nbytes) },
        ]}
      />
    </Section>
  );
}

function Files() {
  const call = useCall();
  const { groups } = useShell().state.header;
  const picked = useFilter<string>("file");
  const rows = useRows("overview.files");
  const format = ({ error, format }: FileRow) =>
    error ? (
      <Badge tone="error" title={error}>
        unreadable
      </Badge>
    ) : (
      <span class="muted" title={format}>
        {format}
      </span>
    );
  return (
    <Section title="Files">
      <Table
        label="Files"
        rows={rows}
        height={120}
        isSelected={({ file }) => file === picked}
        onSelect={({ file }) => call("header.pick", { column: "file", value: file })}
        columns={[
          {
            title: "File",
            cell: ({ file }) => (
              <span class="mono" title={file}>
                {file}
              </span>
            ),
          },
          { title: "Format", width: 78, cell: format },
          {
            title: groups.length > 1 ? "In group" : "Tensors",
            width: 56,
            align: "right",
            cell: ({ tensors }) => formatInteger(tensors),
          },
          { title: "Size", width: 58, align: "right", cell: ({ nbytes }) => formatBytes(nbytes) },
        ]}
      />
    </Section>
  );
}

function Metadata() {
  const rows = useRows("overview.metadata");
  return (
    <Section title="Metadata">
      <Table
        label="Metadata"
        rows={rows}
        height={192}
        empty="This checkpoint holds nothing but tensors."
        columns={[
          {
            title: "Name",
            width: "3fr",
            cell: ({ name }) => (
              <span class="mono muted" title={name}>
                {name}
              </span>
            ),
          },
          {
            title: "Value",
            width: "2fr",
            cell: ({ value }) => (
              <span class="mono" title={value}>
                {value}
              </span>
            ),
          },
        ]}
      />
    </Section>
  );
}

export default { Component: Overview, styles } satisfies PanelDefinition;
