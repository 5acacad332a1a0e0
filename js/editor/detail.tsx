/** One row of the plan: its way through the rules, and what would mend it. */
import { Badge, Button, formatInteger, formatShape, Pending, useQuery } from "@kit";
import { useEditor } from "./context";
import { Key } from "./key";
import { RemedyList } from "./remedies";
import type { Picking } from "./sides";
import { type Detail, STATUSES } from "./types";

interface Props {
  chosen: { key: string; source: string };
  picking: Picking;
  onClose(): void;
}

export function RowDetail({ chosen, picking, onClose }: Props) {
  const { session } = useEditor();
  const query = useQuery<Detail | null>("editor.detail", { ...chosen, preview: session.outlook.preview });
  const row = query.data;
  if (row === null) return null;
  if (!row) return <Pending query={query} />;
  const role = row.status === "unexpected" ? "source" : row.status === "missing" ? "target" : null;
  return (
    <section class="editor-drawer" aria-label="Row details">
      <div class="row">
        <Badge tone={STATUSES[row.status].tone}>{STATUSES[row.status].text}</Badge>
        <b class="editor-line grow">
          <Key text={row.key} />
        </b>
        {role && (
          <Button pressed={picking.picked[role] === row.key} onClick={() => picking.pick(role, row.key)}>
            Pick this {role} key
          </Button>
        )}
        <Button variant="quiet" icon="close" title="Close the details" onClick={onClose} />
      </div>
      <ol class="editor-way">
        {row.way.map(({ line, rule, keys, keyCount, shape, dtype }, index) => (
          <li key={index}>
            {line > 0 ? (
              <button type="button" class="editor-link" onClick={() => session.box.goTo(line)}>
                Line {line}
              </button>
            ) : (
              <span class="muted">{line ? "Hook" : "Source"}</span>
            )}
            <div>
              {rule && <div class="mono muted">{rule}</div>}
              <span class="mono">{keys.join(", ") || "dropped"}</span>
              {keyCount > keys.length && <span class="muted"> and {formatInteger(keyCount - keys.length)} more</span>}
            </div>
            <span class="mono">{shape && `${formatShape(shape)} ${dtype}`}</span>
          </li>
        ))}
        {row.targetShape && (
          <li>
            <span class="muted">Target</span>
            <span class="mono">{row.key}</span>
            <span class={`mono ${row.status.endsWith("mismatch") ? "text-error" : ""}`}>
              {formatShape(row.targetShape)} {row.targetDtype}
            </span>
          </li>
        )}
      </ol>
      {row.hint && <p>{row.hint}</p>}
      {row.traceback && <pre class="editor-code">{row.traceback}</pre>}
      {row.remedies.length > 0 && <RemedyList remedies={row.remedies} base={row.base} />}
    </section>
  );
}
