import { Button, JobProgress, Notice, Section, Select, useCall, useJob, useSetting } from "@kit";
import { useState } from "preact/hooks";
import type { FitSummary, Scanned } from "../messages/lora.generated";
import { useIsLive } from "./live";
import { Notes } from "./notes";

const DTYPES = [
  [null, "The base's dtype"],
  ["float32", "float32"],
] as const;

/** Whether the adapter fits the base, and the way to merge the two. */
export function Merging({ fit, outcome }: { fit: FitSummary; outcome: Scanned["export"] }) {
  const call = useCall();
  const job = useJob("lora", "merge");
  const isLive = useIsLive();
  const [rules, setRules] = useSetting("lora", "adapter_rules");
  const [path, setPath] = useState("merged");
  const [dtype, setDtype] = useState<string | null>(null);
  const merge = (overwrite: boolean) => call("lora.merge", { path, dtype, overwrite });
  return (
    <div class="lora-part">
      <Section title="Fit to the base" actions={<span class="mono muted clip lora-base">{fit.base}</span>}>
        <Notes notes={fit.notes} />
        {isLive && fit.rule && (
          <div>
            <Button onClick={() => setRules(`${rules}\n${fit.rule}`.trim())}>Apply the rule</Button>
          </div>
        )}
        {isLive && fit.ok && (
          <div class="row wrap">
            <input
              class="grow mono"
              aria-label="Folder or file for the merged model"
              value={path}
              onInput={(event) => setPath(event.currentTarget.value)}
            />
            <Select<string | null> label="Dtype" value={dtype} options={DTYPES} onChange={setDtype} />
            <Button
              variant="primary"
              icon="download"
              disabled={!path.trim() || job.state === "running"}
              onClick={() => merge(false)}
            >
              Merge and export
            </Button>
            {outcome?.exists === path && <Button onClick={() => merge(true)}>Replace</Button>}
          </div>
        )}
        <JobProgress job={job} label="Merging" />
        {outcome && job.state === "done" && <Notice tone={outcome.exists ? "warning" : "ok"}>{outcome.text}</Notice>}
      </Section>
    </div>
  );
}
