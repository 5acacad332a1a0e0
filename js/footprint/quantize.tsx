/** The measured half: what a scheme costs each module, which to keep, and the export. */
import {
  Button,
  CopyButton,
  counted,
  formatBytes,
  JobProgress,
  Notice,
  Section,
  Segmented,
  ShareBar,
  Stat,
  Table,
  useCall,
  useJob,
  useQuery,
  useRows,
  useSetting,
} from "@kit";
import { useState } from "preact/hooks";
import type { Cost } from "../messages/footprint.generated";

const SCHEMES = [
  ["int8", "8-bit rows"],
  ["float8", "float8 blocks"],
  ["int4", "4-bit groups"],
] as const;

const formatError = (error: number) => `${(error * 100).toFixed(2)}%`;

export function Quantize() {
  const call = useCall();
  const job = useJob("footprint", "measure");
  const [scheme, setScheme] = useSetting("footprint", "scheme");
  const measured = useQuery("footprint.cost").data;
  const cost = measured?.is_outdated ? undefined : measured;
  const actions = (
    <>
      <Segmented label="Scheme" value={scheme} options={SCHEMES} onChange={setScheme} />
      <Button
        variant={cost ? undefined : "primary"}
        disabled={job.state === "running"}
        onClick={() => call("footprint.start_measuring")}
      >
        Measure
      </Button>
    </>
  );
  return (
    <Section title="Quantize" actions={actions}>
      <JobProgress job={job} label="Measuring" />
      {measured?.is_outdated && <Notice tone="warning">The model has changed since it was measured.</Notice>}
      {!cost && <span class="muted small">Measure reads every weight, and gives its real error and size.</span>}
      {cost && cost.quantized + cost.kept === 0 && <Notice tone="warning">No weight here can be quantized.</Notice>}
      {cost && cost.quantized + cost.kept > 0 && (
        <>
          <Totals cost={cost} />
          <Ranking />
          <Export cost={cost} />
        </>
      )}
      {cost?.note && <span class="muted small">{cost.note}</span>}
    </Section>
  );
}

function Totals({ cost }: { cost: Cost }) {
  return (
    <div class="stats" role="status" aria-label="The whole model, quantized">
      <Stat label="Whole model" detail={`with scales; ${formatBytes(cost.nbytes_before)} as stored`}>
        {formatBytes(cost.nbytes)}
      </Stat>
      <Stat label="Error" detail="of the weights, not of the outputs">
        {cost.non_finite ? "–" : formatError(cost.rel_l2)}
      </Stat>
      <Stat label="Quantized" detail={`${counted(cost.kept, "module")} kept as stored`}>
        {cost.quantized.toLocaleString("en-US")}
      </Stat>
    </div>
  );
}

function Ranking() {
  const call = useCall();
  const rows = useRows("footprint.ranking");
  const largest = rows.data?.largest || 1;
  return (
    <>
      <Table
        label="Modules that suffer most"
        rows={rows}
        height={200}
        empty="No linear layer passes the filters."
        isSelected={({ is_kept }) => is_kept}
        onSelect={({ key, is_kept }) => call("footprint.keep", { key, is_kept: !is_kept })}
        columns={[
          {
            title: "Keep",
            width: 36,
            cell: ({ module, is_kept }) => (
              <input class="footprint-keep" type="checkbox" tabIndex={-1} aria-label={module} checked={is_kept} />
            ),
          },
          {
            title: "Module",
            width: "3fr",
            cell: ({ module }) => (
              <span class="mono" title={module}>
                {module}
              </span>
            ),
          },
          {
            title: "Error",
            width: "2fr",
            cell: ({ rel_l2, is_kept }) =>
              Number.isNaN(rel_l2) ? (
                <span class="text-error">holds NaN or infinity</span>
              ) : (
                <span class={is_kept ? "footprint-kept" : undefined}>
                  <ShareBar share={rel_l2 / largest} text={formatError(rel_l2)} />
                </span>
              ),
          },
          { title: "Stored", width: 56, align: "right", cell: ({ stored }) => formatBytes(stored) },
          {
            title: "After",
            width: 56,
            align: "right",
            cell: ({ nbytes, stored, is_kept }) => formatBytes(is_kept ? stored : nbytes),
          },
        ]}
      />
      <div class="row wrap">
        <span class="grow muted small">Click a module to keep it at full precision. A filter narrows the list.</span>
        <Button onClick={() => call("footprint.keep", { key: null, is_kept: true })}>Keep all listed</Button>
        <Button onClick={() => call("footprint.keep", { key: null, is_kept: false })}>Quantize all listed</Button>
      </div>
    </>
  );
}

function Export({ cost }: { cost: Cost }) {
  const call = useCall();
  const job = useJob("footprint", "export");
  const outcome = useQuery("footprint.exported").data;
  const [path, setPath] = useState("quantized");
  const disabled = job.state === "running" || cost.quantized === 0 || cost.non_finite > 0;
  const start = (overwrite: boolean) => call("footprint.start_export", { path, overwrite });
  return (
    <>
      <div class="row">
        <input
          class="grow mono"
          aria-label="Folder"
          spellcheck={false}
          value={path}
          onInput={(event) => setPath(event.currentTarget.value)}
          onKeyDown={({ key }) => key === "Enter" && !disabled && start(false)}
        />
        <CopyButton text={cost.rules} title={cost.rules}>
          Copy the rules
        </CopyButton>
        <Button variant="primary" disabled={disabled} onClick={() => start(false)}>
          Export quantized
        </Button>
      </div>
      {cost.non_finite > 0 && (
        <Notice tone="warning">
          NaN or infinity cannot be quantized. To export, keep the {counted(cost.non_finite, "module")} with them.
        </Notice>
      )}
      <JobProgress job={job} label="Exporting" />
      {job.state === "cancelled" && <Notice>Cancelled. The destination is as it was.</Notice>}
      {outcome?.exists && outcome.path === path && !disabled && (
        <Notice tone="warning">
          <div class="row">
            <span class="grow">
              <code>{path}</code> exists already.
            </span>
            <Button onClick={() => start(true)}>Replace it</Button>
          </div>
        </Notice>
      )}
      {outcome?.report && (
        <Notice>
          <span class="footprint-report">{outcome.report}</span>
        </Notice>
      )}
    </>
  );
}
