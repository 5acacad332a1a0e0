import { type ParamsOf, type ReplyOf, type RequestName, useCall, useShell } from "@kit";
import { createContext } from "preact";
import { useContext, useMemo } from "preact/hooks";
import type { Proposal } from "../messages/editor.generated";
import { applied, type Session } from "./session";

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
  const call = useCall() as <Name extends RequestName>(
    name: Name,
    params: ParamsOf<Name>,
  ) => Promise<ReplyOf<Name> | undefined>;
  const rewrite = (base: string, text: string) => {
    const isWritten = session.rewrite(base, text);
    report(isWritten ? "" : OUTDATED);
    return isWritten;
  };
  return {
    session,
    screen: session.screen,
    rewrite,
    /** Writes a proposal that was worked out for the text `base`. */
    write: (base: string, proposal: Pick<Proposal, "text" | "replaces">) => rewrite(base, applied(base, proposal)),
    /** A request about the rules as they are typed now. It clears the error of the one before. */
    ask: async <Name extends RequestName>(name: Name, params: ParamsOf<Name>) => {
      report("");
      await session.settle();
      return call(name, params);
    },
  };
}
