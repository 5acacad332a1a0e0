/** Saving and loading the rules, and copying them as Python. */
import { Button, copyText, Notice } from "@kit";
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

export function RulesFileForm({ verb, onClose }: { verb: "Save" | "Load"; onClose(): void }) {
  const { session, screen, ask, rewrite } = useEditor();
  const [path, setPath] = useState(screen.file?.path ?? "mapping.rules");
  const [taken, setTaken] = useState<string>();
  const save = async (overwrite: boolean) => {
    const outcome = await ask<{ exists: boolean }>("save", { path, overwrite });
    if (outcome?.exists) setTaken(path);
    else if (outcome) onClose();
  };
  const load = async () => {
    const base = session.box.text;
    const text = await ask<string>("load", { path });
    if (text !== undefined && rewrite(base, text)) onClose();
  };
  const submit = verb === "Save" ? () => save(false) : load;
  return (
    <PathForm title={`${verb} rules`} path={path} onPath={setPath} onSubmit={submit} onClose={onClose}>
      {taken === path && <Replace path={path} onReplace={() => save(true)} />}
    </PathForm>
  );
}

export function Script({ onClose }: { onClose(): void }) {
  const { ask } = useEditor();
  const [code, setCode] = useState<string>();
  useEffect(() => {
    ask<string>("script").then(async (text) => {
      if (text === undefined) return onClose();
      await copyText(text);
      setCode(text);
    });
  }, []);
  if (code === undefined) return null;
  return (
    <section class="editor-drawer" aria-label="Python">
      <div class="row">
        <span class="grow" role="status">
          Copied. This cell repeats the conversion without a widget.
        </span>
        <Button icon="copy" onClick={() => copyText(code)}>
          Copy again
        </Button>
        <Button variant="quiet" icon="close" title="Close" onClick={onClose} />
      </div>
      <pre class="editor-code" tabIndex={0}>
        {code}
      </pre>
    </section>
  );
}
