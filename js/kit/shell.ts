import { type ComponentType, createContext } from "preact";
import { useContext } from "preact/hooks";
import type { DataSource, ViewState } from "./source";

/** The default export of a panel's index.tsx. */
export interface PanelDefinition {
  Component: ComponentType;
  styles?: string;
  /** Shown under each tensor in the inspector. */
  InspectorSection?: ComponentType<{ tensorKey: string }>;
}

export interface Shell {
  source: DataSource;
  state: ViewState;
  theme: "light" | "dark";
  root: ShadowRoot;
  /** The panels whose code has arrived, by name. */
  panels: Record<string, PanelDefinition>;
  openTab(name: string): void;
  /** Opens a tensor in the tree and its inspector, where this widget has a tree. */
  showTensor?: (key: string) => void;
  /** Shows an error above the panel until it is dismissed. */
  report(message: string): void;
}

export const ShellContext = createContext<Shell | null>(null);

export function useShell(): Shell {
  return useContext(ShellContext) as Shell;
}
