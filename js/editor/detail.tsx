/** One row of the plan: its way through the rules, and what would fix it. */
import { ask, Button, formatInteger, formatShape, Pending, type Reply, useShell } from "@kit";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Detail } from "../messages/editor.generated";
import { useEditor } from "./context";
import { Key, StatusBadge } from "./key";
import { RemedyList } from "./remedies";
import type { Picking } from "./sides";

const PAUSE_MS = 300;

interface Props {
  chosen: { key: string; source: string };
  picking: Picking;
  onClose(): void;
}

export function RowDetail({ chosen, picking, onClose }: Props) {
  const { session, screen } = useEditor();
  const { source } = useShell();
  const [reply, setReply] = useState<Reply<Detail | null>>();
  const drawer = useRef<HTMLElement>(null);
  const shown = useRef<Props["chosen"] | null>(null);
  const { preview } = session.outlook;
  // Finding remedies takes several plans, so it waits for a pause in the typing.
  useLayoutEffect(() => {
    let isWanted = true;
    const fetch = async () => {
      const answer = await ask(source, "editor.detail", { ...chosen, preview });
      if (isWanted) setReply(answer);
    };
    const timer = setTimeout(fetch, shown.current === chosen ? PAUSE_MS : 0);
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [chosen, preview, screen.edition, screen.pending, screen.proof.state]);
  useLayoutEffect(() => {
    if (reply && shown.current !== chosen) drawer.current?.scrollIntoView({ block: "nearest" });
    if (reply) shown.current = chosen;
  }, [reply]);

  if (reply?.value === null) return null;
  if (!reply?.value) return <Pending query={reply ?? {}} />;
  const { row, way, traceback, fixes } = reply.value;
  const role = row.status === "unexpected" ? "source" : row.status === "missing" ? "target" : null;
  return (
    <section ref={drawer} class="editor-drawer" aria-label="Row details">
      <div class="row">
        <StatusBadge row={row} />
        <b class="editor-line grow">
          <Key text={row.key} />
        </b>
        {role && (
          <Button pressed={picking.has(role, row)} onClick={() => picking.pick(role, row)}>
            Pick this {role} key
          </Button>
        )}
        <Button variant="quiet" icon="close" title="Close the details" onClick={onClose} />
      </div>
      <ol class="editor-way">
        {way.map(({ line, rule, keys, key_count, shape, dtype }, index) => (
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
              {key_count > keys.length && <span class="muted"> and {formatInteger(key_count - keys.length)} more</span>}
            </div>
            <span class="mono">{shape && `${formatShape(shape)} ${dtype}`}</span>
          </li>
        ))}
        {row.target_shape && (
          <li>
            <span class="muted">Target</span>
            <span class="mono">{row.key}</span>
            <span class={`mono ${row.status.endsWith("mismatch") ? "text-error" : ""}`}>
              {formatShape(row.target_shape)} {row.target_dtype}
            </span>
          </li>
        )}
      </ol>
      {row.hint && <p>{row.hint}</p>}
      {traceback && (
        <pre class="editor-code" tabIndex={0}>
          {traceback}
        </pre>
      )}
      {row.fix && !fixes.proposals.length && !preview && !screen.mistakes.length && (
        <p class="muted">No unmatched keys beside this one add up to that shape, so this rule is yours to write.</p>
      )}
      {fixes.proposals.length > 0 && <RemedyList {...fixes} />}
    </section>
  );
}
