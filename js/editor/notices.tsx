/** What the shapes cannot show: the plan's warnings, and the guesses that are still to be checked. */
import { Badge, Button, counted, Notice, Pending, useQuery } from "@kit";
import { useState } from "preact/hooks";
import type { Guess, PlanNotice } from "../messages/editor.generated";
import { useEditor } from "./context";

export function Notices() {
  const { screen } = useEditor();
  const [read, setRead] = useState<string[]>([]);
  // A rule that matches nothing is every rule while it is typed: the gutter and the line under the box say so.
  const notices = screen.notices.filter(({ kind, message }) => kind !== "unmatched" && !read.includes(message));
  const { guesses } = screen;
  if (!notices.length && !guesses.length) return null;
  return (
    <div class="editor-notices" role="group" aria-label="Warnings" tabIndex={0}>
      {notices.map((notice) => (
        <Warning key={notice.message} notice={notice} onRead={() => setRead([...read, notice.message])} />
      ))}
      {guesses.map((guess) => (
        <GuessNotice key={guess.line} {...guess} />
      ))}
      {screen.more_notices > 0 && <span class="muted">and {counted(screen.more_notices, "more warning")}</span>}
    </div>
  );
}

export function LineLink({ line }: { line: number }) {
  const { session } = useEditor();
  return (
    <button type="button" class="editor-link" onClick={() => session.box.goTo(line)}>
      Line {line}
    </button>
  );
}

/** A note can be put away. A warning stays until its cause is gone. */
function Warning({ notice, onRead }: { notice: PlanNotice; onRead(): void }) {
  const { level, line, message, offer } = notice;
  const { session, screen, write } = useEditor();
  return (
    <Notice tone={level === "warning" ? "warning" : "info"} onClose={level === "note" ? onRead : undefined}>
      {line > 0 && <LineLink line={line} />}
      {line > 0 && !message.startsWith(`Line ${line}`) && ": "}
      {message.replace(new RegExp(`^Line ${line}\\b`), "")}
      {offer && (
        <div class="row editor-offer">
          <Button disabled={screen.mistakes.length > 0} onClick={() => write(session.planned, offer)}>
            {offer.replaces ? "Change it to" : "Add"}
          </Button>
          <code class="clip" title={offer.text}>
            {offer.text}
          </code>
        </div>
      )}
    </Notice>
  );
}

const GUESS_STATES = {
  proven: <Badge tone="ok">proven</Badge>,
  fits: <Badge tone="info">fits; not proven</Badge>,
  misfit: <Badge tone="error">does not fit</Badge>,
};

function GuessNotice({ line, why, state, confirmation }: Guess) {
  const { session, screen, write } = useEditor();
  const [isOpen, setOpen] = useState(false);
  // With an error, the guesses are those of an older text, whose lines may have moved.
  const isOutdated = screen.mistakes.length > 0;
  const isAsking = isOpen && !isOutdated;
  const query = useQuery("editor.alternatives", isAsking ? { line } : null);
  const { data } = query;
  return (
    <Notice tone={state === "proven" ? "ok" : "warning"}>
      <div class="row">
        <span class="grow">
          <LineLink line={line} /> is a guess{why ? `: ${why}` : "."} {GUESS_STATES[state]}
        </span>
        <Button pressed={isOpen} disabled={isOutdated} onClick={() => setOpen(!isOpen)}>
          Alternatives
        </Button>
        <Button title="Remove the mark" disabled={isOutdated} onClick={() => write(session.planned, confirmation)}>
          It is right
        </Button>
      </div>
      {isAsking && (
        <div class="row wrap editor-offer">
          {!data ? <Pending query={query} /> : !data.proposals.length && "No other reading fits the shapes."}
          {data?.proposals.map((other) => (
            <Button key={other.text} onClick={() => write(data.base, other) && setOpen(false)}>
              {other.label}
            </Button>
          ))}
        </div>
      )}
    </Notice>
  );
}
