import {
  Button,
  counted,
  Empty,
  Facts,
  formatNumber,
  Notice,
  type PanelDefinition,
  Pending,
  Segmented,
  Table,
  useCall,
  useJob,
  useQuery,
  useRows,
  useSetting,
  useShell,
  withoutHubCache,
} from "@kit";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { CountChip, Key, Start, useIsLive } from "../health/shared";
import sharedStyles from "../health/shared.css";
import type { Compared, TensorRow } from "../messages/diff.generated";
import ownStyles from "./diff.css";
import { columnsFor, type Row, TensorStatus, TONES } from "./rows";

function Diff() {
  const call = useCall();
  const job = useJob("diff", "diff");
  const summary = useQuery("diff.summary");
  const [throughRules, setThroughRules] = useSetting("diff", "through_rules");
  const isLive = useIsLive();
  const run = () => call("diff.run");

  const { data } = summary;
  if (!data) return <Pending query={summary} />;
  const { compared } = data;
  return (
    <div class="stack">
      <div class="row">
        <div class="diff-sides">
          <span class="muted">From</span>
          <Key name={withoutHubCache(data.a)} />
          <span class="muted">To</span>
          <Key name={withoutHubCache(data.b)} />
        </div>
        {isLive && data.has_rules && (
          <label class="row">
            <input type="checkbox" checked={throughRules} onChange={() => setThroughRules(!throughRules)} />
            Through the rules
          </label>
        )}
        {isLive && compared && (
          <Button variant={compared.stale ? "primary" : undefined} onClick={run}>
            Compare again
          </Button>
        )}
      </div>
      {data.rules_error && <Notice tone="error">The rules have an error. {data.rules_error}</Notice>}
      {compared ? (
        <Results compared={compared} />
      ) : data.rules_error ? (
        <Empty>Fix it in the Map keys tab, or untick “Through the rules”.</Empty>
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
  const [verdict, setVerdict] = useSetting("diff", "verdict");
  // The chosen verdict keeps its chip when a search leaves it no tensors, or nothing could let go of it.
  const isListed = !verdict || compared.counts.some(([each]) => each === verdict);
  const counts: Compared["counts"] = isListed ? compared.counts : [...compared.counts, [verdict, 0]];
  return (
    <>
      {compared.stale ? (
        <Notice tone="warning">{compared.stale}</Notice>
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
            pressed={verdict === each}
            onClick={isLive ? () => setVerdict(verdict === each ? "" : each) : undefined}
          />
        ))}
      </div>
      <Differences key={JSON.stringify([isTree, verdict])} isTree={isTree} />
    </>
  );
}

function Differences({ isTree }: { isTree: boolean }) {
  const { showTensor } = useShell();
  const isLive = useIsLive();
  const [toggled, setToggled] = useState<string[]>([]);
  const [picked, setPicked] = useState<TensorRow>();
  const rows = useRows("diff.rows", { toggled: isTree ? toggled : null });
  const toggle = ({ path }: Row) =>
    isLive && setToggled(toggled.includes(path) ? toggled.filter((each) => each !== path) : [...toggled, path]);
  const select = (row: Row) => {
    if ("counts" in row) toggle(row);
    else if (row.source) showTensor?.(row.source);
    else setPicked(row);
  };
  const onKey = (event: KeyboardEvent, row: Row) => {
    const toggles = "counts" in row && event.key === (row.is_open ? "ArrowLeft" : "ArrowRight");
    if (toggles) toggle(row);
    return toggles;
  };
  const nesting = (row: Row) => ({ level: row.level, expanded: "counts" in row ? row.is_open : undefined });
  return (
    <>
      <Table
        label="Differences"
        columns={columnsFor(isTree)}
        rows={rows}
        height={360}
        onSelect={select}
        onKey={onKey}
        nesting={isTree ? nesting : undefined}
      />
      {picked && (
        <Notice onClose={() => setPicked(undefined)}>
          <code>{picked.path}</code> is not in the open checkpoint. <TensorStatus row={picked} />
        </Notice>
      )}
    </>
  );
}

/** Through rules, one tensor may become several, under other keys. */
function InspectorSection({ tensorKey }: { tensorKey: string }) {
  const { data, loading } = useQuery("diff.tensor", { key: tensorKey });
  if (!data?.length || loading) return null;
  const facts = data.map((row): [string, ComponentChildren] => [
    row.path === tensorKey ? "Diff" : `Diff as ${row.path}`,
    <>
      <TensorStatus row={row} />
      {Boolean(row.differing) && <div>{sizeOfChange(row)}</div>}
    </>,
  ]);
  return <Facts facts={facts} />;
}

function sizeOfChange({ differing, rel_l2, max_abs }: TensorRow): string {
  const sizes = `relative change ${formatNumber(rel_l2, 3)}, max |Δ| ${formatNumber(max_abs, 3)}`;
  return `${counted(differing ?? 0, "value")}; ${sizes}`;
}

export default { Component: Diff, styles: sharedStyles + ownStyles, InspectorSection } satisfies PanelDefinition;
