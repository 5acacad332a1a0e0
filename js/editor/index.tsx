import { Notice, type PanelDefinition, Pending, type Reply, useShell } from "@kit";
import { useLayoutEffect, useMemo, useReducer, useState } from "preact/hooks";
import box from "./codebox.css";
import { SessionContext, useEditor } from "./context";
import panel from "./editor.css";
import { Notices } from "./notices";
import { PlanView } from "./plan";
import { Rescue } from "./rescue";
import { Rules } from "./rules";
import { Session } from "./session";
import { Sides, usePicking } from "./sides";
import type { Opening } from "./types";

function Editor() {
  const { source } = useShell();
  const [first, setFirst] = useState(() => source.recorded("editor.opening", {}) as Reply<Opening> | undefined);
  useLayoutEffect(() => {
    if (!first) source.request("editor.opening", {}).then((reply) => setFirst(reply as Reply<Opening>));
  }, []);
  return first?.value ? (
    <Opened opening={first.value} revision={first.revision ?? 0} />
  ) : (
    <Pending query={first ?? {}} />
  );
}

function Opened({ opening, revision }: { opening: Opening; revision: number }) {
  const { source, root } = useShell();
  const [, redraw] = useReducer((count: number, _: undefined) => count + 1, 0);
  const session = useMemo(() => new Session(source, root, opening.screen, revision), []);
  useLayoutEffect(() => {
    session.onChange = () => redraw(undefined);
    session.settle();
    const unsubscribe = source.subscribe(() => session.settle());
    return () => {
      unsubscribe();
      session.box.view.destroy();
    };
  }, []);
  return (
    <SessionContext.Provider value={{ session }}>
      <Layout opening={opening} />
    </SessionContext.Provider>
  );
}

function Layout({ opening: { source, target } }: { opening: Opening }) {
  const { session } = useEditor();
  const picking = usePicking();
  return (
    <div class="stack editor">
      {target && <Sides source={source} target={target} picking={picking} />}
      <Rescue subject={JSON.stringify([source, target].map((side) => side && [side.name, side.keys]))} />
      <Rules hasTarget={target !== null} />
      {session.error && <Notice tone="error">{session.error}</Notice>}
      <Notices />
      <PlanView hasTarget={target !== null} picking={picking} />
    </div>
  );
}

export default { Component: Editor, styles: panel + box } satisfies PanelDefinition;
