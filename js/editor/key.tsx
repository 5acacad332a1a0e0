import { Badge } from "@kit";
import type { PlanLine } from "../messages/editor.generated";
import { STATUSES } from "./statuses";

/** A key or a template. Too long for its place, it loses its start: keys differ at their ends. */
export function Key({ text }: { text: string }) {
  return (
    <span class="editor-key mono" title={text}>
      <bdi>{text.split(/(#)/).map((part, index) => (index % 2 ? <i key={index}>{part}</i> : part))}</bdi>
    </span>
  );
}

export function StatusBadge({ row: { status, is_proven, target_shape } }: { row: PlanLine }) {
  const { text, tone } = STATUSES[status];
  if (status === "ok" && target_shape) {
    return is_proven ? (
      <Badge tone="ok" title="A run of both models used it, and their outputs agreed">
        proven
      </Badge>
    ) : (
      <Badge tone={tone} title="Its shape fits. No run has shown that it is the right tensor">
        fits
      </Badge>
    );
  }
  return <Badge tone={tone}>{text}</Badge>;
}
