import {
  Button,
  Empty,
  JobProgress,
  Notice,
  type PanelDefinition,
  Pending,
  type Query,
  Segmented,
  Select,
  useCall,
  useJob,
  useQuery,
} from "@kit";
import { useEffect, useState } from "preact/hooks";
import type { Pictures, Scanned } from "../messages/lora.generated";
import { Compare, ExpertDetail } from "./detail";
import { type Cell, cellName, Grid, isCrowded, type Picture } from "./grid";
import { useIsLive, useViewSetting } from "./live";
import styles from "./lora.css";
import { Merging } from "./merging";
import { Notes } from "./notes";
import { Reading } from "./reading";
import { Repair } from "./repair";

const ACROSS: Record<string, string> = { expert: "Experts", layer: "Dense modules" };

function Lora() {
  const query = useQuery("lora.overview");
  const job = useJob("lora", "scan");
  const call = useCall();
  const overview = query.data;
  if (!overview) return <Pending query={query} />;
  if (overview.ready) return <Findings overview={overview} />;
  return (
    <div class="stack">
      <JobProgress job={job} label="Reading the experts" />
      {overview.error && <Notice tone="error">{overview.error}</Notice>}
      {job.state !== "running" && job.state !== "done" && (
        <Empty>
          <Button variant="primary" icon="play" onClick={() => call("lora.scan")}>
            Scan the experts ({overview.size})
          </Button>
        </Empty>
      )}
    </div>
  );
}

/** The pictures of one matrix. Those of the others are fetched behind them, to be at hand when they are picked. */
function usePictures(view: { across: string; flagged_only: boolean }, matrix: string): Query<Pictures | null> {
  const [isShown, setShown] = useState(false);
  const useMatrix = (own: string) =>
    useQuery("lora.pictures", own === matrix || isShown ? { ...view, matrix: own } : null);
  const queries: Record<string, Query<Pictures | null>> = { A: useMatrix("A"), B: useMatrix("B"), BA: useMatrix("BA") };
  const hasData = Boolean(queries[matrix].data);
  useEffect(() => setShown((was) => was || hasData), [hasData]);
  return queries[matrix];
}

function Findings({ overview }: { overview: Scanned }) {
  const [metric, setMetric] = useViewSetting("metric");
  const [matrix, setMatrix] = useViewSetting("matrix");
  const isLive = useIsLive();
  const call = useCall();
  const [chosen, setAcross] = useState("");
  const [flaggedOnly, setFlaggedOnly] = useState(false);
  const [isTall, setTall] = useState(false);
  const across = overview.grids.includes(chosen) ? chosen : overview.grids[0];
  const query = usePictures({ across, flagged_only: flaggedOnly }, matrix);
  const picture = query.data && { ...query.data, ...query.data.metrics[metric] };
  const both = metric === "norm" ? "BA" : "Both";
  return (
    <div class="stack">
      {overview.is_outdated ? (
        <Notice tone="warning">
          <div class="row">
            <span class="grow">The model has changed since this scan.</span>
            {isLive && <Button onClick={() => call("lora.scan_again")}>Scan again</Button>}
          </div>
        </Notice>
      ) : (
        <Notes notes={overview.notes} sound="ok" />
      )}
      <div class="row wrap">
        <Select label="Metric" value={metric} options={Object.entries(overview.metrics)} onChange={setMetric} />
        {!overview.is_plain && metric !== "effective_rank" && (
          <Segmented
            label="Matrix"
            value={matrix}
            options={Object.entries({ A: "A", B: "B", BA: both })}
            onChange={setMatrix}
          />
        )}
        <span class="grow" />
        {overview.grids.length > 1 && (
          <Segmented label="Modules" value={across} options={Object.entries(ACROSS)} onChange={setAcross} />
        )}
        {picture && isCrowded(picture) && (
          <Button pressed={isTall} onClick={() => setTall(!isTall)}>
            Tall rows
          </Button>
        )}
        {isLive && (
          <Button pressed={flaggedOnly} onClick={() => setFlaggedOnly(!flaggedOnly)}>
            Flagged rows only
          </Button>
        )}
      </div>
      {picture ? (
        <Picker key={picture.across} picture={picture} isTall={isTall} overview={overview} />
      ) : (
        <Pending query={query} />
      )}
      {overview.fit && <Merging fit={overview.fit} outcome={overview.written.merge} />}
    </div>
  );
}

/** The heatmap, and under it the one or two cells that were picked. */
function Picker({ picture, isTall, overview }: { picture: Picture; isTall: boolean; overview: Scanned }) {
  const isLive = useIsLive();
  const [cells, setCells] = useState<Cell[]>([]);
  const [wantsSecond, setWantsSecond] = useState(false);
  const { across, rows, columns } = picture;
  const picked = cells.filter(([id, column]) => column < columns.length && rows.some((row) => row.id === id));
  const names = picked.map((cell) => cellName(picture, cell));
  const unit = across === "expert" ? "expert" : "module";
  const pick = (cell: Cell, withShift: boolean) => {
    const isSecond = (withShift || wantsSecond) && picked.length && String(picked[0]) !== String(cell);
    setCells(isSecond ? [picked[0], cell] : [cell]);
    setWantsSecond(false);
  };
  const isOneRow = picked.length === 2 && picked[0][0] === picked[1][0];
  return (
    <>
      {rows.length ? (
        <Grid picture={picture} isTall={isTall} picked={picked} onPick={isLive ? pick : undefined} />
      ) : (
        <Empty>No row matches. Clear the search, or show all rows.</Empty>
      )}
      <Reading overview={overview} />
      {isLive && (
        <div class="lora-part stack">
          {picked.length ? (
            <div class="row">
              <b class="mono clip grow">{names.join("  ·  ")}</b>
              <Button pressed={wantsSecond} onClick={() => setWantsSecond(!wantsSecond)}>
                {wantsSecond ? `Click another ${unit}` : "Compare with…"}
              </Button>
              <Button variant="quiet" icon="close" title="Close" onClick={() => setCells([])} />
            </div>
          ) : (
            <span class="muted">
              Click a cell for that {unit}’s matrices; Shift-click a second for their raw values.
            </span>
          )}
          {picked.length === 1 && <ExpertDetail across={across} cell={picked[0]} />}
          {picked.length === 2 && (
            <Compare
              across={across}
              cells={picked}
              names={picked.map(([, at], side) => (isOneRow ? `#${columns[at]}` : ["First", "Second"][side]))}
              isPlain={overview.is_plain}
            />
          )}
        </div>
      )}
      {isLive && !overview.is_plain && <Repair picture={picture} picked={picked} outcome={overview.written.repair} />}
    </>
  );
}

export default { Component: Lora, styles } satisfies PanelDefinition;
