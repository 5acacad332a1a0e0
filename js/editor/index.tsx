import { ask, Notice, type PanelDefinition, Pending, type Reply, useShell } from "@kit";
import { useLayoutEffect, useMemo, useReducer, useState } from "preact/hooks";
import type { Screen } from "../messages/editor.generated";
import box from "./codebox.css";
import { SessionContext, useEditor } from "./context";
import panel from "./editor.css";
import { Notices } from "./notices";
import { PlanView } from "./plan";
import { ProofView } from "./proof";
import { Rescue } from "./rescue";
import { Rules } from "./rules";
import { Session } from "./session";
import { Sides, usePicking } from "./sides";

function Editor() {
  const { source } = useShell();
  const [first, setFirst] = useState(() => source.recorded("editor.screen", {}) as Reply<Screen> | undefined);
  useLayoutEffect(() => {
    if (!first) ask(source, "editor.screen", {}).then(setFirst);
  }, []);
  return first?.value ? (
    <Opened screen={first.value} revision={first.revision ?? 0} />
  ) : (
    <Pending query={first ?? {}} />
  );
}

function Opened({ screen, revision }: { screen: Screen; revision: number }) {
  const { source, root, report } = useShell();
  const [, redraw] = useReducer((count: number, _: undefined) => count + 1, 0);
  const session = useMemo(() => new Session(source, root, screen, revision), []);
  useLayoutEffect(() => {
    session.onChange = () => redraw(undefined);
    session.onEdit = () => report("");
    session.settle();
    const unsubscribe = source.subscribe(() => session.settle());
    return () => {
      unsubscribe();
      session.box.view.destroy();
    };
  }, []);
  return (
    <SessionContext.Provider value={{ session }}>
      <Layout />
    </SessionContext.Provider>
  );
}

/** A click may take its button away, and the second half of a double click would then press the next one. */
function dropSecondClick(event: MouseEvent) {
  const button = (event.target as Element).closest("button");
  if (event.detail > 1 && button && !button.closest(".editor-history")) event.stopPropagation();
}

function Layout() {
  const { session, screen } = useEditor();
  const { source, target } = screen;
  const picking = usePicking();
  return (
    <div class="stack editor" onClickCapture={dropSecondClick}>
      {target && <Sides source={source} target={target} picking={picking} />}
      <Rescue subject={JSON.stringify([source, target].map((side) => side && [side.name, side.keys]))} />
      <Rules />
      {session.error && <Notice tone="error">{session.error}</Notice>}
      <Notices />
      {target && <ProofView />}
      <PlanView picking={picking} />
    </div>
  );
}

export default { Component: Editor, styles: panel + box } satisfies PanelDefinition;
