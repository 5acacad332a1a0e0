import { Button, type Job, JobProgress, Notice } from "@kit";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { Written } from "../messages/lora.generated";

interface SavingProps {
  label: string;
  firstPath: string;
  action: string;
  job: Job;
  outcome?: Written;
  disabled?: boolean;
  onSave(path: string, overwrite: boolean): void;
  children?: ComponentChildren;
  /** What can be done with the result. */
  next?: ComponentChildren;
}

/** A path, the options, and what came of writing there. It asks before it replaces anything. */
export function Saving({ label, firstPath, action, job, outcome, disabled, onSave, children, next }: SavingProps) {
  const [path, setPath] = useState(firstPath);
  const isOff = disabled || !path.trim() || job.state === "running";
  return (
    <>
      <div class="row wrap">
        <input
          class="grow mono"
          aria-label={label}
          value={path}
          onInput={(event) => setPath(event.currentTarget.value)}
        />
        {children}
        <Button variant="primary" icon="download" disabled={isOff} onClick={() => onSave(path, false)}>
          {action}
        </Button>
        {outcome?.exists === path && (
          <Button disabled={isOff} onClick={() => onSave(path, true)}>
            Replace
          </Button>
        )}
      </div>
      <JobProgress job={job} label="Writing" />
      {outcome && job.state === "done" && (
        <Notice tone={outcome.tone}>
          <div class="row">
            <span class="grow">{outcome.text}</span>
            {!outcome.exists && next}
          </div>
        </Notice>
      )}
    </>
  );
}
