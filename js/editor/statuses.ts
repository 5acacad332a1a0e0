import type { Tone } from "@kit";
import type { PlanLine } from "../messages/editor.generated";

export type Status = PlanLine["status"];

/** In the order in which they are listed. Green is kept for what a run has proven. */
export const STATUSES: Record<Status, { text: string; tone: Tone }> = {
  error: { text: "error", tone: "error" },
  collision: { text: "collision", tone: "error" },
  shape_mismatch: { text: "shape mismatch", tone: "error" },
  unexpected: { text: "unexpected", tone: "warning" },
  missing: { text: "missing", tone: "warning" },
  dtype_mismatch: { text: "dtype mismatch", tone: "info" },
  dropped: { text: "dropped", tone: "neutral" },
  ok: { text: "ok", tone: "info" },
};
