import { type Params, useCall, useShell } from "@kit";
import { createContext } from "preact";
import { useContext, useMemo } from "preact/hooks";
import { appended, type Session } from "./session";

export const SessionContext = createContext<{ session: Session } | null>(null);

const OUTDATED = "The rules changed while that was being worked out, so nothing was written. Try it again.";

/** Draws rows again only when they would look different: a keystroke redraws the panel before its reply is in. */
export function useRowsOnScreen<T>(draw: () => T, ...inputs: unknown[]): T {
  const { session } = useEditor();
  return useMemo(draw, [session.screen, session.box.line, session.outlook.preview, ...inputs]);
}

/** The session, and the ways in which a click acts on it. */
export function useEditor() {
  const { session } = useContext(SessionContext) as { session: Session };
  const { report } = useShell();
  const call = useCall();
  const rewrite = (base: string, text: string) => {
    const isWritten = session.rewrite(base, text);
    report(isWritten ? "" : OUTDATED);
    return isWritten;
  };
  return {
    session,
    screen: session.screen,
    rewrite,
    /** Adds lines at the end, and takes out the line numbered `removes`. */
    append: (base: string, lines: string, removes = 0) => {
      const kept = base.split("\n").filter((_, index) => index + 1 !== removes);
      return rewrite(base, appended(kept.join("\n"), lines));
    },
    /** A request about the rules as they are typed now. */
    ask: async <T>(method: string, params: Params = {}) => {
      await session.settle();
      return call<T>(`editor.${method}`, params);
    },
  };
}
