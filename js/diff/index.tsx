import {
  Button,
  counted,
  Facts,
  formatNumber,
  JobProgress,
  Notice,
  type PanelDefinition,
  Pending,
  Segmented,
  Table,
  type Tone,
  useCall,
  useJob,
  useQuery,
  useRows,
  useSetting,
  useShell,
} from "@kit";
import { useState } from "preact/hooks";
import { CountChip, Key, Start, type Unread, useIsLive } from "../health/shared";
import sharedStyles from "../health/shared.css";
import ownStyles from "./diff.css";
import { columnsFor, type Row, type Status, type TensorDiff, TensorStatus, TONES } from "./rows";

interface Sides {
  a: string;
  b: string;
  has_rules: boolean;
}

interface Compared {
  sentence: string;
  tone: Tone;
  counts: [Status, number][];
  is_stale: boolean;
  is_renamed: boolean;
}

function Diff() {
  const call = useCall();
  const job = useJob("diff", "diff");
  const summary = useQuery<Sides & (Compared | Unread)>("diff.summary");
  const [throughRules, setThroughRules] = useSetting<boolean>("diff", "through_rules");
  const isLive = useIsLive();
  const run = () => call("diff.run");

  const { data } = summary;
  if (!data) return <Pending query={summary} />;
  return (
    <div class="stack">
      <div class="row">
        <div class="diff-sides">
          <span class="muted">From</span>
          <Key name={data.a} />
          <span class="muted">To</span>
          <Key name={data.b} />
        </div>
        {isLive && data.has_rules && (
          <label class="row">
            <input type="checkbox" checked={throughRules} onChange={() => setThroughRules(!throughRules)} />
            Through the rules
          </label>
        )}
        {isLive && "counts" in data && (
          <Button variant={data.is_stale ? "primary" : undefined} onClick={run} disabled={job.state === "running"}>
            Compare again
          </Button>
        )}
      </div>
      {"counts" in data ? (
        <>
          <JobProgress job={job} label="Comparing" />
          <Results compared={data} />
        </>
      ) : (
        <Start unread={data} job={job} start={run} label="Comparing" action="Compare">
          A comparison shows what changed, by how much, and what stayed frozen.
        </Start>
      )}
    </div>
  );
}

function Results({ compared }: { compared: Compared }) {
  const isLive = useIsLive();
  const [isTree, setTree] = useState(true);
  const [status, setStatus] = useSetting<Status | "">("diff", "status");
  // The chosen status keeps its chip when a search leaves it no tensors, or nothing could let go of it.
  const isListed = !status || compared.counts.some(([each]) => each === status);
  const counts: Compared["counts"] = isListed ? compared.counts : [...compared.counts, [status, 0]];
  return (
    <>
      {compared.is_stale ? (
        <Notice tone="warning">The rules have changed since this comparison. Compare again to apply them.</Notice>
      ) : (
        <Notice tone={compared.tone}>{compared.sentence}</Notice>
      )}
      <div class="row wrap">
        <Segmented
          label="Show"
          value={isTree}
          onChange={setTree}
          options={[
            [true, "Tree"],
            [false, "Largest changes"],
          ]}
        />
        {counts.map(([each, count]) => (
          <CountChip
            key={each}
            label={each}
            count={count}
            tone={TONES[each]}
            pressed={status === each}
            onClick={isLive ? () => setStatus(status === each ? "" : each) : undefined}
          />
        ))}
      </div>
      <Differences key={JSON.stringify([isTree, status])} isTree={isTree} isRenamed={compared.is_renamed} />
    </>
  );
}

function Differences({ isTree, isRenamed }: { isTree: boolean; isRenamed: boolean }) {
  const { showTensor } = useShell();
  const isLive = useIsLive();
  const [toggled, setToggled] = useState<string[]>([]);
  const rows = useRows<Row>(isTree ? "diff.tree" : "diff.largest", isTree ? { toggled } : {});
  const toggle = ({ path }: Row) =>
    isLive && setToggled(toggled.includes(path) ? toggled.filter((each) => each !== path) : [...toggled, path]);
  const select = (row: Row) => {
    if ("counts" in row) toggle(row);
    else if (!isRenamed && row.status !== "added") showTensor?.(row.path);
  };
  const onKey = (event: KeyboardEvent, row: Row) => {
    const toggles = "counts" in row && event.key === (row.is_open ? "ArrowLeft" : "ArrowRight");
    if (toggles) toggle(row);
    return toggles;
  };
  const nesting = (row: Row) => ({ level: row.level, expanded: "counts" in row ? row.is_open : undefined });
  return (
    <Table
      label="Differences"
      columns={columnsFor(isTree)}
      rows={rows}
      height={360}
      onSelect={select}
      onKey={onKey}
      nesting={isTree ? nesting : undefined}
    />
  );
}

function InspectorSection({ tensorKey }: { tensorKey: string }) {
  const { data, loading } = useQuery<TensorDiff | null>("diff.tensor", { key: tensorKey });
  if (!data || loading) return null;
  const facts: Parameters<typeof Facts>[0]["facts"] = [["Diff", <TensorStatus row={data} />]];
  if (data.differing) {
    const sizes = `relative change ${formatNumber(data.rel_l2, 3)}, max |Δ| ${formatNumber(data.max_abs, 3)}`;
    facts.push(["Change", `${counted(data.differing, "value")}; ${sizes}`]);
  }
  return <Facts facts={facts} />;
}

export default { Component: Diff, styles: sharedStyles + ownStyles, InspectorSection } satisfies PanelDefinition;
