import { Button, Section, Select, useCall, useJob, useSetting, withoutHubCache } from "@kit";
import { useState } from "preact/hooks";
import type { FitSummary, Written } from "../messages/lora.generated";
import { useIsLive } from "./live";
import { Notes } from "./notes";
import { Saving } from "./saving";

const DTYPES = [
  [null, "The base's dtype"],
  ["float32", "float32"],
] as const;

/** Whether the adapter fits the base, and the way to merge the two. */
export function Merging({ fit, outcome }: { fit: FitSummary; outcome?: Written }) {
  const call = useCall();
  const job = useJob("lora", "merge");
  const isLive = useIsLive();
  const [rules, setRules] = useSetting("lora", "adapter_rules");
  const [unties, setUnties] = useSetting("lora", "adapter_untie");
  const [dtype, setDtype] = useState<string | null>(null);
  return (
    <div class="lora-part">
      <Section
        title="Fit to the base"
        actions={<span class="mono muted clip lora-base">{withoutHubCache(fit.base)}</span>}
      >
        {/* Not green: names and shapes also fit a base that the adapter was not trained on. */}
        <Notes notes={fit.notes} sound="info" />
        {isLive && fit.rule && (
          <div>
            <Button onClick={() => setRules(`${rules}\n${fit.rule}`.trim())}>Apply the rule</Button>
          </div>
        )}
        {isLive && fit.ok && (
          <Saving
            label="Folder or file for the merged model"
            firstPath="merged"
            action="Merge and export"
            job={job}
            outcome={outcome}
            onSave={(path, overwrite) => call("lora.merge", { path, dtype, overwrite })}
          >
            {(fit.is_tied || unties) && (
              <Button pressed={unties} onClick={() => setUnties(!unties)}>
                Untie
              </Button>
            )}
            <Select<string | null> label="Dtype" value={dtype} options={DTYPES} onChange={setDtype} />
          </Saving>
        )}
      </Section>
    </div>
  );
}
