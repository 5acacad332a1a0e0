/** Saving and loading the rules, and copying them as Python. */
import { ask, Button, copyText, Notice, type Reply, useShell } from "@kit";
import type { ComponentChildren } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { useEditor } from "./context";

interface PathFormProps {
  title: string;
  path: string;
  onPath(path: string): void;
  onSubmit(): void;
  onClose(): void;
  disabled?: boolean;
  children?: ComponentChildren;
}

/** Paths are the kernel's, which may be on another machine, so they are typed and not picked. */
export function PathForm({ title, path, onPath, onSubmit, onClose, disabled, children }: PathFormProps) {
  const input = useRef<HTMLInputElement>(null);
  useLayoutEffect(() => input.current?.focus(), []);
  return (
    <section class="editor-drawer" aria-label={title}>
      <div class="row">
        <input
          ref={input}
          class="grow mono"
          aria-label="Path"
          spellcheck={false}
          value={path}
          onInput={(event) => onPath(event.currentTarget.value)}
          onKeyDown={({ key }) => (key === "Escape" ? onClose() : key === "Enter" && !disabled && onSubmit())}
        />
        <Button variant="primary" disabled={disabled} onClick={onSubmit}>
          {title}
        </Button>
        <Button variant="quiet" icon="close" title="Close" onClick={onClose} />
      </div>
      {children}
    </section>
  );
}

export function Replace({ path, onReplace }: { path: string; onReplace(): void }) {
  return (
    <Notice tone="warning">
      <div class="row">
        <span class="grow">
          <code>{path}</code> exists already.
        </span>
        <Button onClick={onReplace}>Replace it</Button>
      </div>
    </Notice>
  );
}

interface FileFormProps {
  verb: "Save" | "Load";
  /** Whether the rules' own file is known to hold something else, so that it opens on that question. */
  isTaken?: boolean;
  onClose(): void;
}

export function RulesFileForm({ verb, isTaken, onClose }: FileFormProps) {
  const { session, screen, ask, rewrite } = useEditor();
  const [path, setPath] = useState(screen.file?.path ?? "mapping.rules");
  const [taken, setTaken] = useState(isTaken ? path : undefined);
  const save = async (overwrite: boolean) => {
    const isSaved = await ask("editor.save", { path, overwrite });
    if (isSaved === false) setTaken(path);
    else if (isSaved) onClose();
  };
  const load = async () => {
    const base = session.box.text;
    const isUnsaved = !screen.file?.is_saved;
    const text = await ask("editor.load", { path });
    if (text === undefined || !rewrite(base, text)) return;
    if (isUnsaved && base !== text) session.onReplace(base);
    session.markLoaded();
    onClose();
  };
  const submit = verb === "Save" ? () => save(false) : load;
  return (
    <PathForm title={`${verb} rules`} path={path} onPath={setPath} onSubmit={submit} onClose={onClose}>
      {taken === path && <Replace path={path} onReplace={() => save(true)} />}
    </PathForm>
  );
}

/** The cell follows the rules and the export options. The clipboard cannot, so it says when the two differ. */
export function Script({ presses, exportChoice, onClose }: { presses: number; exportChoice: object; onClose(): void }) {
  const { session, screen } = useEditor();
  const { source } = useShell();
  const [reply, setReply] = useState<Reply<string>>();
  const [copied, setCopied] = useState<string>();
  const fetch = async () => {
    await session.settle();
    const latest = await ask(source, "editor.script", {});
    setReply(latest);
    return latest.value;
  };
  const copy = async () => {
    const code = await fetch();
    if (code !== undefined) await copyText(code);
    setCopied(code);
  };
  useEffect(() => void copy(), [presses]);
  useEffect(() => void (reply && fetch()), [screen.edition, exportChoice]);
  if (!reply) return null;
  const code = reply.value;
  return (
    <section class="editor-drawer" aria-label="Python">
      <div class="row">
        <span class={`grow ${code !== undefined && code === copied ? "" : "text-warning"}`} role="status">
          {code === undefined
            ? `There is nothing to copy. ${reply.error}`
            : code === copied
              ? "Copied. This cell repeats the conversion without a widget."
              : "This cell is newer than the one on the clipboard."}
        </span>
        <Button icon="copy" onClick={copy}>
          Copy again
        </Button>
        <Button variant="quiet" icon="close" title="Close" onClick={onClose} />
      </div>
      {code !== undefined && (
        <pre class="editor-code" tabIndex={0}>
          {code}
        </pre>
      )}
    </section>
  );
}
