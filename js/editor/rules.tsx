/** The rule box with its toolbar, its status line, and the drawer that a toolbar button opens. */
import { redo, redoDepth, undo, undoDepth } from "@codemirror/commands";
import { Button, counted, Icon } from "@kit";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { useEditor } from "./context";
import { Export, useExportChoice } from "./export";
import { RulesFileForm, Script } from "./files";
import { Suggestions } from "./suggestions";

type Drawer = "Suggest" | "Load" | "Save" | "Replace" | "Python" | "Export";

export function Rules() {
  const { session, screen, ask } = useEditor();
  const [drawer, setDrawer] = useState<Drawer | null>(null);
  const [presses, setPresses] = useState(0);
  const exportChoice = useExportChoice();
  const holder = useRef<HTMLDivElement>(null);
  const { view } = session.box;
  useLayoutEffect(() => holder.current?.prepend(view.dom), [view]);
  session.onSave = async () => {
    if (!screen.file) return setDrawer("Save");
    const isSaved = await ask("editor.save", { path: screen.file.path });
    if (!isSaved) setDrawer(isSaved === false ? "Replace" : "Save");
  };

  const close = () => setDrawer(null);
  const opens = (name: Drawer) => ({
    pressed: drawer === name,
    onClick: () => setDrawer(drawer === name ? null : name),
  });
  const copyAsPython = () => {
    setDrawer("Python");
    setPresses(presses + 1);
  };
  const hasMistakes = screen.mistakes.length > 0;
  return (
    <div class="editor-rules">
      <div class="row wrap editor-toolbar">
        {screen.target && (
          <Button
            {...opens("Suggest")}
            disabled={hasMistakes && drawer !== "Suggest"}
            title="Write rules for what is left"
          >
            Suggest
          </Button>
        )}
        <span class="row editor-history">
          <Button variant="quiet" disabled={!undoDepth(view.state)} onClick={() => undo(view)}>
            Undo
          </Button>
          <Button variant="quiet" disabled={!redoDepth(view.state)} onClick={() => redo(view)}>
            Redo
          </Button>
        </span>
        <span class="grow" />
        <Button {...opens("Load")}>Load</Button>
        <Button {...opens("Save")}>Save</Button>
        <Button icon="copy" onClick={copyAsPython}>
          Copy as Python
        </Button>
        <Button {...opens("Export")} icon="download" variant={drawer === "Export" ? undefined : "primary"}>
          Export
        </Button>
      </div>
      {(drawer === "Load" || drawer === "Save") && <RulesFileForm key={drawer} verb={drawer} onClose={close} />}
      {drawer === "Replace" && <RulesFileForm verb="Save" isTaken onClose={close} />}
      {drawer === "Python" && <Script presses={presses} exportChoice={exportChoice.stated} onClose={close} />}
      <Export isOpen={drawer === "Export"} choice={exportChoice} onClose={close} />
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
          {file.path.split(/[/\\]/).at(-1)} · {file.is_saved ? "saved" : "unsaved changes"}
        </span>
      )}
    </div>
  );
}
