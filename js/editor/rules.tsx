/** The rule box with its toolbar, its status line, and the drawer that a toolbar button opens. */
import { redo, redoDepth, undo, undoDepth } from "@codemirror/commands";
import { Button, counted, Icon } from "@kit";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { useEditor } from "./context";
import { Export } from "./export";
import { RulesFileForm, Script } from "./files";
import { Suggestions } from "./suggestions";

type Drawer = "Suggest" | "Load" | "Save" | "Python" | "Export";

export function Rules({ hasTarget }: { hasTarget: boolean }) {
  const { session, screen, ask } = useEditor();
  const [drawer, setDrawer] = useState<Drawer | null>(null);
  const holder = useRef<HTMLDivElement>(null);
  const { view } = session.box;
  useLayoutEffect(() => holder.current?.prepend(view.dom), [view]);
  session.onSave = async () => {
    const outcome = screen.file && (await ask<{ exists: boolean }>("save", { path: screen.file.path }));
    if (!outcome || outcome.exists) setDrawer("Save");
  };

  const close = () => setDrawer(null);
  const opens = (name: Drawer) => ({
    pressed: drawer === name,
    onClick: () => setDrawer(drawer === name ? null : name),
  });
  const hasMistakes = screen.mistakes.length > 0;
  return (
    <div class="editor-rules">
      <div class="row wrap editor-toolbar">
        {hasTarget && (
          <Button
            {...opens("Suggest")}
            disabled={hasMistakes && drawer !== "Suggest"}
            title="Write rules for what is left"
          >
            Suggest
          </Button>
        )}
        <Button variant="quiet" disabled={!undoDepth(view.state)} onClick={() => undo(view)}>
          Undo
        </Button>
        <Button variant="quiet" disabled={!redoDepth(view.state)} onClick={() => redo(view)}>
          Redo
        </Button>
        <span class="grow" />
        <Button {...opens("Load")}>Load</Button>
        <Button {...opens("Save")}>Save</Button>
        <Button {...opens("Python")} icon="copy">
          Copy as Python
        </Button>
        <Button {...opens("Export")} icon="download" variant={drawer === "Export" ? undefined : "primary"}>
          Export
        </Button>
      </div>
      {(drawer === "Load" || drawer === "Save") && <RulesFileForm key={drawer} verb={drawer} onClose={close} />}
      {drawer === "Python" && <Script onClose={close} />}
      <Export isOpen={drawer === "Export"} hasTarget={hasTarget} onClose={close} />
      <div ref={holder} class="editor-box">
        <StatusLine />
      </div>
      {drawer === "Suggest" && <Suggestions onClose={close} />}
    </div>
  );
}

/** Always there, so that an error that comes and goes with the keystrokes moves nothing. */
function StatusLine() {
  const { session, screen } = useEditor();
  const { line } = session.box;
  const { mistakes, notices, matches, file } = screen;
  const mistake = mistakes.find((each) => each.line === line) ?? mistakes[0];
  const idle = notices.find((notice) => notice.kind === "unmatched" && notice.line === line);
  const count = matches.find(([number]) => number === line)?.[1];
  const text = mistake
    ? `Line ${mistake.line}, column ${mistake.column}: ${mistake.cause}`
    : (idle?.message ??
      (count === undefined ? "Tab completes keys and ops." : `Line ${line} matches ${counted(count, "key")}.`));
  return (
    <div class="row small editor-status-line">
      <span class={`row grow ${mistake ? "text-error" : idle ? "text-warning" : "muted"}`} role="status">
        {(mistake || idle) && <Icon name="alert" />}
        <span class="clip" title={text}>
          {text}
        </span>
      </span>
      {file && (
        <span class="muted" title={file.path}>
          {file.path.split(/[/\\]/).at(-1)} · {file.isSaved ? "saved" : "unsaved changes"}
        </span>
      )}
    </div>
  );
}
