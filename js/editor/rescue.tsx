/** Offers back rules that would otherwise be lost: those of an earlier kernel, and those that typing replaced. */
import { Button, counted, Notice } from "@kit";
import { useLayoutEffect, useState } from "preact/hooks";
import { useEditor } from "./context";

/** Reads the browser's copy, or with `text`, replaces it. A sandboxed frame has no storage, and then no copy. */
function stored(name: string, text?: string): string {
  try {
    if (text) localStorage.setItem(name, text);
    else if (text === "") localStorage.removeItem(name);
    return localStorage.getItem(name) ?? "";
  } catch {
    return "";
  }
}

/** `subject` tells this pair of checkpoints from any other. */
export function Rescue({ subject }: { subject: string }) {
  const { session } = useEditor();
  const name = `ckpt-widgets:rules:${subject}`;
  const [earlier, setEarlier] = useState(() => (session.screen.version ? "" : stored(name)));
  useLayoutEffect(() => {
    session.onEdit = (text) => stored(name, text);
  }, [name]);
  // After a page reload, the kernel soon sends these very rules.
  useLayoutEffect(() => {
    if (earlier === session.planned) setEarlier("");
  }, [session.planned]);

  const offer = (text: string, message: string, dismiss: () => void) => (
    <Notice onClose={dismiss}>
      <div class="row">
        <span class="grow" title={text}>
          {message}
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
  const forgetEarlier = () => {
    if (stored(name) === earlier) stored(name, "");
    setEarlier("");
  };
  const forgetDisplaced = () => {
    session.displaced = null;
    session.onChange();
  };
  return (
    <>
      {earlier.trim() &&
        offer(earlier, "This browser has other rules that you typed for these checkpoints.", forgetEarlier)}
      {session.displaced !== null &&
        offer(session.displaced, "The rules were set elsewhere while you typed. Your text was kept.", forgetDisplaced)}
    </>
  );
}
