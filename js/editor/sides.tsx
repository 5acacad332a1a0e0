/** The two checkpoints: what they are made of, and which of their keys have no partner yet. */
import { Button, counted, formatInteger, formatPercent, formatShape, Icon } from "@kit";
import { useLayoutEffect, useState } from "preact/hooks";
import { useEditor, useRowsOnScreen } from "./context";
import { Key } from "./key";
import { RemedyList, writeIfPlain } from "./remedies";
import type { PrefixGroup, Remedies, Side } from "./types";

export type Role = "source" | "target";
export type Picking = ReturnType<typeof usePicking>;

/** A key of each side; the second pick writes their rule, or asks what the shapes leave open. */
export function usePicking() {
  const { session, ask, append } = useEditor();
  const [picked, setPicked] = useState<Partial<Record<Role, string>>>({});
  const [question, setQuestion] = useState<Remedies>();
  const clear = () => {
    setPicked({});
    setQuestion(undefined);
  };
  // Other rules leave other keys, so what was picked may be gone.
  useLayoutEffect(clear, [session.planned]);
  const pick = async (role: Role, key: string) => {
    const pair = { ...picked, [role]: picked[role] === key ? undefined : key };
    setPicked(pair);
    setQuestion(undefined);
    if (pair.source === undefined || pair.target === undefined) return;
    const found = await ask<Remedies>("pair", pair);
    if (!found || writeIfPlain(found, append)) clear();
    else setQuestion(found);
  };
  return { picked, question, pick, clear };
}

export function Sides({ source, target, picking }: { source: Side; target: Side; picking: Picking }) {
  const { screen } = useEditor();
  const { picked, question, clear } = picking;
  const isMatched = !screen.counts.unexpected && !screen.counts.missing;
  // It never folds by itself, which would move the rules under the user's fingers.
  const [isFolded, setFolded] = useState(isMatched);
  const waiting = picked.source === undefined ? "source" : "target";
  const first = picked.source ?? picked.target;
  return (
    <div class={`editor-sides ${isFolded ? "folded" : ""}`}>
      <SideCard end="source" side={source} groups={screen.unexpected} picking={picking} />
      <SideCard end="target" side={target} groups={screen.missing} picking={picking} />
      {question ? (
        <div class="editor-picked editor-asking">
          <RemedyList {...question} onDone={clear} />
          <Button variant="quiet" icon="close" title="Clear the pick" onClick={clear} />
        </div>
      ) : (
        <div class="editor-picked row muted small">
          {first === undefined ? (
            <span>
              {!isMatched && !isFolded && "Pick a key on each side to write the rule for them and all their siblings."}
            </span>
          ) : (
            <>
              <span class="clip" role="status">
                Now pick the {waiting} key for <code>{first}</code>
              </span>
              <Button variant="quiet" icon="close" title="Clear the pick" onClick={clear} />
            </>
          )}
          <span class="grow" />
          <Button variant="quiet" onClick={() => setFolded(!isFolded)}>
            {isFolded ? "Show" : "Hide"} unmatched keys
          </Button>
        </div>
      )}
    </div>
  );
}

interface CardProps {
  end: Role;
  side: Side;
  groups: PrefixGroup[];
  picking: Picking;
}

function SideCard({ end: role, side, groups, picking }: CardProps) {
  const { screen } = useEditor();
  const [title, other] = role === "source" ? ["Source", "target"] : ["Target", "source"];
  const unmatched = screen.counts[role === "source" ? "unexpected" : "missing"];
  return (
    <section class="editor-card" aria-label={title}>
      <div class="editor-card-head">
        <div class="row">
          <b>{title}</b>
          <span class="clip grow muted" title={side.name}>
            {side.name.split(/[/\\]/).filter(Boolean).at(-1)}
          </span>
          <span class={unmatched ? "text-warning" : "text-ok"}>{formatInteger(unmatched)} unmatched</span>
        </div>
        <div class="editor-prefixes">
          {side.prefixes.map(({ name, count, share }) => (
            <span key={name} class="editor-prefix" title={`${name}: ${counted(count, "key")}`}>
              <code class="clip">{name}</code> <span class="muted">{formatPercent(share)}</span>
            </span>
          ))}
        </div>
        <div class="muted small clip" title="By name, before any rule">
          {formatInteger(side.shared)} of {counted(side.keys, "key")} ({formatPercent(side.shared / side.keys)}) are in
          the {other} by name
        </div>
      </div>
      <div class="editor-unmatched" role="group" aria-label={`Unmatched ${role} keys`}>
        {groups.map((group) => (
          <Group key={group.prefix} role={role} group={group} picking={picking} />
        ))}
        {!groups.length && (
          <div class="editor-all-matched muted">
            {!unmatched && <Icon name="check" />}
            {unmatched ? "No unmatched key passes the filter." : "Every key is matched."}
          </div>
        )}
      </div>
    </section>
  );
}

function Group({ role, group, picking }: { role: Role; group: PrefixGroup; picking: Picking }) {
  const { session } = useEditor();
  const [isOpen, setOpen] = useState(true);
  const entries = useRowsOnScreen(
    () =>
      isOpen &&
      group.entries.map(({ label, key, count, shape, rules }, index) => (
        <button
          type="button"
          key={index}
          class={`editor-entry ${session.touches(rules) ? "touched" : ""}`}
          aria-pressed={picking.picked[role] === key}
          title={`${key}  ${formatShape(shape)}`}
          onClick={() => picking.pick(role, key)}
        >
          <Key text={label} />
          {count > 1 && <span class="muted small">×{formatInteger(count)}</span>}
          <span class="editor-entry-shape mono muted">{formatShape(shape)}</span>
        </button>
      )),
    isOpen,
    picking.picked,
  );
  return (
    <div>
      <button type="button" class="editor-group" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
        <Icon name="chevron" />
        <code class="clip">{group.prefix}</code>
        <span class="muted small">{counted(group.count, "key")}</span>
      </button>
      {entries}
      {isOpen && group.hidden > 0 && (
        <div class="editor-entry muted small">and {formatInteger(group.hidden)} more: filter the plan to find them</div>
      )}
    </div>
  );
}
