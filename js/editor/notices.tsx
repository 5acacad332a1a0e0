/** What the shapes cannot show: the plan's warnings, and the guesses that are still to be checked. */
import { Button, counted, Notice, Pending, useQuery } from "@kit";
import { useState } from "preact/hooks";
import { useEditor } from "./context";
import type { Alternative, PlanNotice } from "./types";

const GUESS = /(?:^|\s+)#\s*check\b:?\s*(.*)$/;

function withLine(text: string, line: number, change: (old: string) => string): string {
  return text
    .split("\n")
    .map((old, index) => (index + 1 === line ? change(old) : old))
    .join("\n");
}

export function guessesIn(rules: string): { line: number; why: string }[] {
  return rules.split("\n").flatMap((text, index) => {
    const found = text.match(GUESS);
    return found?.index ? [{ line: index + 1, why: found[1] }] : [];
  });
}

export function Notices() {
  const { session, screen } = useEditor();
  const [read, setRead] = useState<string[]>([]);
  // A rule that matches nothing is every rule while it is typed: the gutter and the line under the box say so.
  const notices = screen.notices.filter(({ kind, message }) => kind !== "unmatched" && !read.includes(message));
  const guesses = guessesIn(session.planned);
  if (!notices.length && !guesses.length) return null;
  return (
    <div class="editor-notices" role="group" aria-label="Warnings" tabIndex={0}>
      {notices.map((notice) => (
        <Warning key={notice.message} notice={notice} onRead={() => setRead([...read, notice.message])} />
      ))}
      {guesses.map((guess) => (
        <Guess key={guess.line} {...guess} />
      ))}
      {screen.moreNotices > 0 && <span class="muted">and {counted(screen.moreNotices, "more warning")}</span>}
    </div>
  );
}

function LineLink({ line }: { line: number }) {
  const { session } = useEditor();
  return (
    <button type="button" class="editor-link" onClick={() => session.box.goTo(line)}>
      Line {line}
    </button>
  );
}

/** A note can be put away. A warning stays until its cause is gone. */
function Warning({ notice, onRead }: { notice: PlanNotice; onRead(): void }) {
  const { level, line, message, offer, replaces } = notice;
  const { session, screen, append, rewrite } = useEditor();
  const base = session.planned;
  const write = () =>
    replaces
      ? rewrite(
          base,
          withLine(base, line, () => offer),
        )
      : append(base, offer);
  return (
    <Notice tone={level === "warning" ? "warning" : "info"} onClose={level === "note" ? onRead : undefined}>
      {line > 0 && <LineLink line={line} />}
      {line > 0 && !message.startsWith(`Line ${line}`) && ": "}
      {message.replace(new RegExp(`^Line ${line}\\b`), "")}
      {offer && (
        <div class="row editor-offer">
          <Button disabled={screen.mistakes.length > 0} onClick={write}>
            {replaces ? "Change it to" : "Add"}
          </Button>
          <code class="clip" title={offer}>
            {offer}
          </code>
        </div>
      )}
    </Notice>
  );
}

function Guess({ line, why }: { line: number; why: string }) {
  const { session, screen, rewrite } = useEditor();
  const [isOpen, setOpen] = useState(false);
  const isAsking = isOpen && !screen.mistakes.length;
  const query = useQuery<{ base: string; alternatives: Alternative[] }>(
    "editor.alternatives",
    isAsking ? { line } : null,
  );
  const { data } = query;
  const base = session.planned;
  const confirm = () =>
    rewrite(
      base,
      withLine(base, line, (old) => old.replace(GUESS, "")),
    );
  return (
    <Notice tone="warning">
      <div class="row">
        <span class="grow">
          <LineLink line={line} /> is a guess{why ? `: ${why}` : "."}
        </span>
        <Button pressed={isOpen} onClick={() => setOpen(!isOpen)}>
          Alternatives
        </Button>
        <Button title="Remove the mark" onClick={confirm}>
          It is right
        </Button>
      </div>
      {isAsking && (
        <div class="row wrap editor-offer">
          {!data ? <Pending query={query} /> : !data.alternatives.length && "No other reading fits the shapes."}
          {data?.alternatives.map(({ label, text }) => (
            <Button key={text} onClick={() => rewrite(data.base, text) && setOpen(false)}>
              {label}
            </Button>
          ))}
        </div>
      )}
    </Notice>
  );
}
