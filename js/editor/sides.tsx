/** The two checkpoints: what they are made of, and which of their keys have no partner yet. */
import { Button, counted, formatInteger, formatPercent, formatShape, Icon, type Page } from "@kit";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Proposals, Side, UnmatchedLine } from "../messages/editor.generated";
import { useEditor, useRowsOnScreen } from "./context";
import { Key } from "./key";
import { RemedyList, writeIfPlain } from "./remedies";

export type Role = "source" | "target";
export type Picking = ReturnType<typeof usePicking>;
type Picked = Pick<UnmatchedLine, "key" | "label" | "count">;

const LINE_HEIGHT = 22;
const LINES_IN_VIEW = 8;

const isSame = (picked: Picked | undefined, line: Picked) => picked?.key === line.key && picked.count === line.count;

/** A key or a folded entry of each side. The second pick writes their rule, or asks what is left open. */
export function usePicking() {
  const { session, ask, write } = useEditor();
  const [picked, setPicked] = useState<Partial<Record<Role, Picked>>>({});
  const [question, setQuestion] = useState<Proposals>();
  const clear = () => {
    setPicked({});
    setQuestion(undefined);
  };
  // Other rules leave other keys, so what was picked may be gone.
  useLayoutEffect(clear, [session.planned]);
  const pick = async (role: Role, line: Picked) => {
    const pair = { ...picked, [role]: isSame(picked[role], line) ? undefined : line };
    setPicked(pair);
    setQuestion(undefined);
    const { source, target } = pair;
    if (!source || !target) return;
    const families = source.count > 1 || target.count > 1;
    const found = await ask("editor.pair", { source: source.key, target: target.key, families });
    if (!found || writeIfPlain(found, write)) clear();
    else setQuestion(found);
  };
  return { picked, question, pick, clear, has: (role: Role, line: Picked) => isSame(picked[role], line) };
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
      <SideCard end="source" side={source} page={screen.unexpected} picking={picking} />
      <SideCard end="target" side={target} page={screen.missing} picking={picking} />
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
                Now pick the {waiting} key for <code>{first.label}</code>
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
  page: Page<UnmatchedLine>;
  picking: Picking;
}

function SideCard({ end: role, side, page, picking }: CardProps) {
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
          <span class={unmatched ? "text-warning" : "muted"}>{formatInteger(unmatched)} unmatched</span>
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
      <Unmatched role={role} page={page} picking={picking} />
    </section>
  );
}

/** Only the lines near those in view are fetched and drawn. */
function Unmatched({ role, page, picking }: { role: Role; page: Page<UnmatchedLine>; picking: Picking }) {
  const { session } = useEditor();
  const scroller = useRef<HTMLDivElement>(null);
  const follow = () => {
    const first = Math.floor((scroller.current?.scrollTop ?? 0) / LINE_HEIGHT);
    session.want(role, first, first + LINES_IN_VIEW);
  };
  const lines = useRowsOnScreen(
    () => page.rows.map((line) => <Line key={line.name} role={role} line={line} picking={picking} />),
    picking.picked,
  );
  return (
    <div ref={scroller} class="editor-unmatched" role="group" aria-label={`Unmatched ${role} keys`} onScroll={follow}>
      {page.total > 0 ? (
        <div style={{ height: page.total * LINE_HEIGHT, paddingTop: Math.min(page.start, page.total) * LINE_HEIGHT }}>
          {lines}
        </div>
      ) : (
        <NoneUnmatched role={role} />
      )}
    </div>
  );
}

function NoneUnmatched({ role }: { role: Role }) {
  const { counts } = useEditor().screen;
  if (counts[role === "source" ? "unexpected" : "missing"]) {
    return <div class="editor-all-matched muted">No unmatched key passes the filter.</div>;
  }
  const faults = [
    counts.collision > 0 && counted(counts.collision, "key collides", "keys collide"),
    counts.error > 0 && counted(counts.error, "key has an error", "keys have errors"),
    counts.shape_mismatch > 0 && counted(counts.shape_mismatch, "shape does not fit", "shapes do not fit"),
  ].filter(Boolean);
  return faults.length ? (
    <div class="editor-all-matched text-error">{faults.join(", ")}. See the plan.</div>
  ) : (
    <div class="editor-all-matched muted">Every key is matched.</div>
  );
}

function Line({ role, line, picking }: { role: Role; line: UnmatchedLine; picking: Picking }) {
  const { session } = useEditor();
  const { kind, name, label, count, is_open, numbers } = line;
  const toggle = () => session.toggle(role, name);
  if (kind === "prefix") {
    return (
      <button type="button" class="editor-group" aria-expanded={is_open} onClick={toggle}>
        <Icon name="chevron" />
        <code class="clip">{label}</code>
        <span class="muted small">{counted(count, "key")}</span>
      </button>
    );
  }
  const shape = formatShape(line.shape ?? []);
  return (
    <div class={`editor-entry-line ${kind} ${session.touches(line.rules) ? "touched" : ""}`}>
      <button
        type="button"
        class="editor-entry"
        aria-pressed={picking.has(role, line)}
        title={`${label}  ${numbers}  ${shape}`}
        onClick={() => picking.pick(role, line)}
      >
        <Key text={label} />
        {count > 1 && <span class="editor-numbers small">{numbers || `×${formatInteger(count)}`}</span>}
        <span class="editor-entry-shape mono muted">{shape}</span>
      </button>
      {count > 1 && (
        <button
          type="button"
          class="editor-unfold muted"
          aria-expanded={is_open}
          aria-label={`List the ${counted(count, "key")} of ${label}`}
          onClick={toggle}
        >
          <Icon name="chevron" />
        </button>
      )}
    </div>
  );
}
