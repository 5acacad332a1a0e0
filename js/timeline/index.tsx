import {
  Button,
  counted,
  Empty,
  formatBytes,
  JobProgress,
  Notice,
  type PanelDefinition,
  Pending,
  Segmented,
  Select,
  useCall,
  useJob,
  useQuery,
  useShell,
} from "@kit";
import { useEffect, useState } from "preact/hooks";
import type { Summary } from "../messages/timeline.generated";
import { type Metric, Picture, type Rows } from "./picture";
import styles from "./timeline.css";

const METRICS = [
  ["change", "Change"],
  ["norm", "Norm"],
  ["nonfinite", "NaN and Inf"],
] as const;
const ROWS = [
  ["modules", "Modules"],
  ["experts", "Experts"],
] as const;
const OPENS = [
  ["tensor", "the tensor"],
  ["diff", "the diff"],
] as const;

function Timeline() {
  const query = useQuery("timeline.summary");
  const job = useJob("timeline", "read");
  if (query.data === undefined) return <Pending query={query} />;
  return (
    <div class="stack">
      <JobProgress job={job} label="Reading the steps" />
      {query.data ? <Results summary={query.data} /> : <Unread />}
    </div>
  );
}

function Unread() {
  const call = useCall();
  const job = useJob("timeline", "read");
  const cost = useQuery("timeline.cost").data;
  const startsNow = job.state === "idle" && Boolean(cost?.starts_itself);
  useEffect(() => {
    if (startsNow) call("timeline.read");
  }, [startsNow]);
  return (
    <Empty>
      <p>Follows every tensor through the steps of this run.{cost && ` It reads about ${formatBytes(cost.nbytes)}.`}</p>
      {cost && job.state !== "running" && !startsNow && (
        <Button variant="primary" icon="play" onClick={() => call("timeline.read")}>
          Read the steps
        </Button>
      )}
    </Empty>
  );
}

function Results({ summary }: { summary: Summary }) {
  const { source, showTensor, openTab } = useShell();
  const call = useCall();
  const job = useJob("timeline", "read");
  const [metric, setMetric] = useState<Metric>("change");
  const [rows, setRows] = useState<Rows>("modules");
  const [opens, setOpens] = useState<"tensor" | "diff">("tensor");
  const isLive = source.connection !== "saved";
  const [first, ...rest] = summary.verdict.lines;
  const open = async (step: number, label: string) => {
    if (opens === "diff") {
      if ((await call("timeline.open_diff", { step })) !== undefined) openTab("diff");
      return;
    }
    const key = await call("timeline.open_tensor", { step, rows, label });
    if (key !== undefined) showTensor?.(key);
  };
  // After a refresh that did not end, newer steps may be bad.
  const isStale = job.state === "failed" || job.state === "cancelled";
  return (
    <>
      <Notice tone={isStale && summary.verdict.tone === "ok" ? "neutral" : summary.verdict.tone}>
        {isStale && <p>The refresh did not finish, so this is as of the reading before.</p>}
        <b>{first}</b>
        {rest.map((line) => (
          <p key={line}>{line}</p>
        ))}
      </Notice>
      <div class="row wrap">
        <Segmented<Metric> label="Show" value={metric} options={METRICS} onChange={setMetric} />
        {summary.has_experts && <Segmented<Rows> label="Rows" value={rows} options={ROWS} onChange={setRows} />}
        <span class="grow" />
        {isLive && (
          <>
            <span class="muted">A click opens</span>
            <Segmented<typeof opens> label="A click opens" value={opens} options={OPENS} onChange={setOpens} />
            <Button disabled={job.state === "running"} title="Read the new steps" onClick={() => call("timeline.read")}>
              Refresh
            </Button>
          </>
        )}
      </div>
      <Picture {...{ summary, metric, rows }} onOpen={isLive ? open : undefined} />
      {isLive && summary.steps.length > 1 && <Average summary={summary} />}
    </>
  );
}

function Average({ summary: { steps, unit, verdict } }: { summary: Summary }) {
  const call = useCall();
  const { name } = useShell().state.header;
  const [chosen, choose] = useState<{ first?: number; last?: number }>({});
  const [outcome, setOutcome] = useState<{ text: string; name?: string }>();
  const listed = (step?: number) => (step !== undefined && steps.includes(step) ? step : undefined);
  const last = listed(chosen.last) ?? verdict.last_sound ?? steps[steps.length - 1];
  const first = listed(chosen.first) ?? steps[Math.max(0, steps.indexOf(last) - 2)];
  const options = steps.map((step) => [step, String(step)] as const);
  // The notice lasts as long as the mean is what is open.
  useEffect(() => {
    if (outcome && outcome.name !== name) setOutcome(outcome.name === undefined ? { ...outcome, name } : undefined);
  }, [outcome, name]);
  const average = async () => {
    const count = await call("timeline.average", { first, last });
    if (count) setOutcome({ text: `The mean of ${counted(count, unit)}, from ${first} to ${last},` });
  };
  return (
    <>
      <div class="row wrap">
        <span class="muted">From {unit}</span>
        <Select<number>
          label="First to average"
          value={first}
          options={options}
          onChange={(step) => choose({ first: step, last })}
        />
        <span class="muted">to</span>
        <Select<number>
          label="Last to average"
          value={last}
          options={options}
          onChange={(step) => choose({ first, last: step })}
        />
        <Button disabled={first === last} onClick={average}>
          Average these
        </Button>
      </div>
      {outcome && <Notice>{outcome.text} is open in the other tabs. To save it, use Export under Map keys.</Notice>}
    </>
  );
}

export default { Component: Timeline, styles } satisfies PanelDefinition;
