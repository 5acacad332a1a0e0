export type Params = Record<string, unknown>;
export type Tone = "error" | "warning" | "info" | "ok" | "neutral";

export interface Totals {
  tensors: number;
  params: number;
  nbytes: number;
  tied: number;
  unit: string;
}

export interface HeaderState {
  name: string;
  group: string;
  groups: [name: string, tensors: number][];
  backends: string[];
  problems: number;
  whole: Totals;
  selected: Totals;
  filters: { facet: string; label: string; value: unknown }[];
}

export interface JobStatus {
  state: "idle" | "running" | "done" | "cancelled" | "failed";
  done: number;
  total: number;
  error: string;
}

export interface PanelState {
  name: string;
  title: string;
  revision: number;
  badge: [text: string, tone: Tone] | null;
  settings: Params;
  jobs: Record<string, JobStatus>;
}

export interface ViewState {
  version: number;
  searchable: boolean;
  header: HeaderState;
  panels: PanelState[];
}

export interface Reply<T = unknown> {
  value?: T;
  error?: string;
  /** The panel's revision when it answered. */
  revision?: number;
}

/** Where every view gets its data: a kernel, or the inside of a saved page. */
export interface DataSource {
  readonly state: ViewState;
  /** "waiting" is a kernel that is slow to answer, which is not a dead one. */
  readonly connection: "live" | "waiting" | "dead" | "saved";
  readonly bundles: Record<string, { digest: string; code?: string }>;
  /** Never rejects: a failure is a reply with `error`. */
  request(name: string, params: Params): Promise<Reply>;
  /** A reply that came with the widget. */
  recorded(name: string, params: Params): Reply | undefined;
  /** Calls `listener` when the state or the connection changes, until the result is called. */
  subscribe(listener: () => void): () => void;
}

/** Equal for equal requests, whatever the order of their parameters. */
export function requestKey(name: string, params: Params): string {
  const entries = Object.entries(params).filter(([, value]) => value !== undefined);
  return JSON.stringify([name, entries.sort(([a], [b]) => (a < b ? -1 : 1))]);
}
