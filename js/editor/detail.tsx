/** One row of the plan: its way through the rules, and what would mend it. */
import { Badge, Button, formatInteger, formatShape, Pending, type Reply, useShell } from "@kit";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { useEditor } from "./context";
import { Key } from "./key";
import { RemedyList } from "./remedies";
import type { Picking } from "./sides";
import { type Detail, STATUSES } from "./types";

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
    const ask = async () => {
      const answer = await source.request("editor.detail", { ...chosen, preview });
      if (isWanted) setReply(answer as Reply<Detail | null>);
    };
    const timer = setTimeout(ask, shown.current === chosen ? PAUSE_MS : 0);
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [chosen, preview, screen.version, screen.pending]);
  useLayoutEffect(() => {
    if (reply && shown.current !== chosen) drawer.current?.scrollIntoView({ block: "nearest" });
    if (reply) shown.current = chosen;
  }, [reply]);

  const row = reply?.value;
  if (row === null) return null;
  if (!row) return <Pending query={reply ?? {}} />;
  const role = row.status === "unexpected" ? "source" : row.status === "missing" ? "target" : null;
  return (
    <section ref={drawer} class="editor-drawer" aria-label="Row details">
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
      {row.traceback && (
        <pre class="editor-code" tabIndex={0}>
          {row.traceback}
        </pre>
      )}
      {row.fix && !row.remedies.length && !preview && !screen.mistakes.length && (
        <p class="muted">No unmatched keys beside this one add up to that shape, so this rule is yours to write.</p>
      )}
      {row.remedies.length > 0 && <RemedyList remedies={row.remedies} base={row.base} />}
    </section>
  );
}
