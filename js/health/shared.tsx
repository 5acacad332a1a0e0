// What the Health, Layout and Diff tabs have in common.
import { Button, Empty, formatBytes, formatInteger, type Job, JobProgress, type Tone, useShell } from "@kit";
import type { ComponentChildren } from "preact";
import { useEffect } from "preact/hooks";

/** False on a saved page, which answers only the requests that were recorded for it. */
export const useIsLive = () => useShell().source.connection !== "saved";

interface StartProps {
  unread: { nbytes: number; starts_itself: boolean };
  job: Job;
  start(): void;
  label: string;
  action: string;
  children: ComponentChildren;
}

/** Stands in for a tab's results: it starts the job, or asks first where that would be costly. */
export function Start({ unread, job, start, label, action, children }: StartProps) {
  const startsNow = job.state === "idle" && unread.starts_itself;
  useEffect(() => {
    if (startsNow) start();
  }, [startsNow]);
  return (
    <div class="stack">
      <JobProgress job={job} label={label} />
      <Empty>
        <p>
          {job.state === "cancelled" && "Cancelled. "}
          {children} It reads {formatBytes(unread.nbytes)}.
        </p>
        {job.state !== "running" && !startsNow && (
          <p class="checks-start">
            <Button variant="primary" icon="play" onClick={start}>
              {action}
            </Button>
          </p>
        )}
      </Empty>
    </div>
  );
}

interface ChipProps {
  label: string;
  count: number;
  tone: Tone;
  pressed: boolean;
  /** Without it, the chip is only a count. */
  onClick?(): void;
}

/** A count that filters the rows when it is pressed. */
export function CountChip({ label, count, tone, pressed, onClick }: ChipProps) {
  return (
    <button
      type="button"
      class={`checks-chip tone-${tone}`}
      aria-pressed={pressed}
      disabled={!onClick}
      onClick={onClick}
    >
      {label} <b>{formatInteger(count)}</b>
    </button>
  );
}

/** A key that loses its start, not its end, when it does not fit. */
export const Key = ({ name }: { name: string }) => (
  <div class="checks-key mono clip" title={name}>
    <bdi>{name}</bdi>
  </div>
);
