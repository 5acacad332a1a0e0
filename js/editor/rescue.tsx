/** Offers back rules that would otherwise be lost: those of an earlier kernel, and those that were replaced. */
import { Button, counted, Notice } from "@kit";
import { useLayoutEffect, useState } from "preact/hooks";
import { useEditor } from "./context";

const MOST_KEPT = 10;
const MOST_OFFERED = 3;

interface Copy {
  name: string;
  text: string;
}

/** An empty text removes the copy. A sandboxed frame has no storage, and then no copies. */
function store(name: string, text: string): void {
  try {
    if (text.trim()) localStorage.setItem(name, text);
    else localStorage.removeItem(name);
  } catch {}
}

/** The newest first, since a name ends in the time at which its editor was made. */
function storedCopies(prefix: string): Copy[] {
  try {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(prefix));
    names.sort().reverse();
    for (const name of names.splice(MOST_KEPT)) localStorage.removeItem(name);
    return names.map((name) => ({ name, text: localStorage.getItem(name) ?? "" }));
  } catch {
    return [];
  }
}

/**
 * Each editor writes to a copy of its own, so nothing that is done in it can replace the copy of an earlier one.
 * `subject` tells this pair of checkpoints from any other.
 */
export function Rescue({ subject }: { subject: string }) {
  const { session, screen } = useEditor();
  const prefix = `ckpt-widgets:rules:${subject}`;
  const own = `${prefix}:${screen.editor}`;
  const [copies, setCopies] = useState<Copy[]>([]);
  const refresh = () => setCopies(storedCopies(prefix).filter(({ name }) => name !== own));
  useLayoutEffect(() => {
    session.onType = (text) => store(own, text);
    session.onReplace = (text) => {
      store(`${own}:${Date.now()}`, text);
      refresh();
    };
    refresh();
  }, [own]);
  const isSaved = Boolean(screen.file?.is_saved) && session.planned === session.box.text;
  useLayoutEffect(() => {
    if (isSaved) store(own, "");
  }, [isSaved, screen.version]);

  const offer = (text: string, message: string, dismiss: () => void) => (
    <Notice key={text} onClose={dismiss}>
      <div class="row">
        <span class="grow clip" title={text}>
          {message} <code class="muted">{text.trim().split("\n")[0]}</code>
        </span>
        <Button
          onClick={() => {
            dismiss();
            session.box.write(text);
          }}
        >
          Restore {counted(text.trimEnd().split("\n").length, "line")}
        </Button>
      </div>
    </Notice>
  );
  const forget = (text: string) => {
    for (const copy of copies) if (copy.text === text) store(copy.name, "");
    refresh();
  };
  const forgetDisplaced = () => {
    session.displaced = null;
    session.onChange();
  };
  const others = [...new Set(copies.map(({ text }) => text))].filter((text) => text !== session.planned);
  return (
    <>
      {others
        .slice(0, MOST_OFFERED)
        .map((text) =>
          offer(text, "This browser has other rules that you typed for these checkpoints.", () => forget(text)),
        )}
      {session.displaced !== null &&
        offer(session.displaced, "The rules were set elsewhere while you typed. Your text was kept.", forgetDisplaced)}
    </>
  );
}
