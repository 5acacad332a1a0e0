import type { PanelState, ViewState } from "../messages/header.generated";

export type { HeaderState, JobStatus, PanelState, Totals, ViewState } from "../messages/header.generated";

// Each file of js/messages adds its panel to KernelRequests and KernelSettings.
export type RequestName = keyof KernelRequests;
export type ParamsOf<Name extends RequestName> = KernelRequests[Name]["params"];
export type ReplyOf<Name extends RequestName> = KernelRequests[Name]["reply"];
export type PanelName = keyof KernelSettings;

export type Params = Record<string, unknown>;
export type Tone = NonNullable<PanelState["badge"]>[1];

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
  /** Never rejects: a failure is a reply with `error`. Views call it through `ask`. */
  request(name: string, params: Params): Promise<Reply>;
  /** A reply that came with the widget. */
  recorded(name: string, params: Params): Reply | undefined;
  /** Calls `listener` when the state or the connection changes, until the result is called. */
  subscribe(listener: () => void): () => void;
}

/** `source.request`, with the request's types. */
export function ask<Name extends RequestName>(source: DataSource, name: Name, params: ParamsOf<Name>) {
  return source.request(name, params) as Promise<Reply<ReplyOf<Name>>>;
}

/** Equal for equal requests, whatever the order of their parameters. */
export function requestKey(name: string, params: Params): string {
  const entries = Object.entries(params).filter(([, value]) => value !== undefined);
  return JSON.stringify([name, entries.sort(([a], [b]) => (a < b ? -1 : 1))]);
}
