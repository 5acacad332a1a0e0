import { useCallback, useEffect, useRef, useState } from "preact/hooks";
import { useShell } from "./shell";
import {
  type JobStatus,
  type PanelName,
  type PanelState,
  type Params,
  type ParamsOf,
  type Reply,
  type ReplyOf,
  type RequestName,
  requestKey,
} from "./source";

export interface Query<T> {
  /** The latest answer. It stays while a newer one is on its way. */
  data?: T;
  error?: string;
  loading: boolean;
}

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface Rows<Row, Extra = unknown> extends Query<Page<Row> & Extra> {
  total: number;
  at(index: number): Row | undefined;
  /** Says which rows are in view. */
  want?(first: number, last: number): void;
}

/** The parameters of a request, which may be left out if it needs none. */
type Given<P, Or = never> = Record<string, never> extends P ? [params?: P | Or] : [params: P | Or];
type PagedName = { [Name in RequestName]: ReplyOf<Name> extends Page<unknown> ? Name : never }[RequestName];
type RowOf<Name extends RequestName> = ReplyOf<Name> extends Page<infer Row> ? Row : never;

type Call = <Name extends RequestName>(
  name: Name,
  ...params: Given<ParamsOf<Name>>
) => Promise<ReplyOf<Name> | undefined>;

const IDLE: JobStatus = { state: "idle", done: 0, total: 0, error: "" };
const PAGE_STEP = 20;
const PAGE_ROWS = 80;

function usePanel(name: string): PanelState | undefined {
  return useShell().state.panels.find((panel) => panel.name === name);
}

/** Asks "<panel>.<method>", and again when the parameters or the panel change. `null` asks nothing. */
export function useQuery<Name extends RequestName>(
  name: Name,
  ...params: Given<ParamsOf<Name>, null>
): Query<ReplyOf<Name>>;
export function useQuery(name: string, params: Params | null = {}): Query<unknown> {
  return useAnswer(name, params);
}

function useAnswer<T>(name: string, params: Params | null): Query<T> {
  const { source } = useShell();
  const revision = usePanel(name.split(".")[0])?.revision ?? 0;
  const key = params && requestKey(name, params);
  const [held, setHeld] = useState(() => ({ key, reply: params ? source.recorded(name, params) : undefined }));
  const isAsking = useRef(false);
  const isStale = key !== null && (held.key !== key || !held.reply || (held.reply.revision ?? 0) < revision);

  // One request at a time, so replies cannot cross, and typing or scrolling never queues work in the kernel.
  useEffect(() => {
    if (!isStale || !params || isAsking.current) return;
    isAsking.current = true;
    source.request(name, params).then((reply) => {
      isAsking.current = false;
      const isLost = source.connection === "dead" && reply.error;
      setHeld((last) => ({
        key,
        reply: { ...(isLost && last.reply ? last.reply : reply), revision: reply.revision ?? revision },
      }));
    });
  });

  const reply = key === null ? undefined : (held.reply as Reply<T> | undefined);
  return { data: reply?.value, error: reply?.error, loading: isStale };
}

/** A long table, of which only the rows near those in view are fetched. The method takes `start` and `stop`. */
export function useRows<Name extends PagedName>(
  name: Name,
  ...params: Given<Omit<ParamsOf<Name>, "start" | "stop">>
): Rows<RowOf<Name>, ReplyOf<Name>>;
export function useRows(name: string, params: object = {}): Rows<unknown> {
  const [span, setSpan] = useState({ start: 0, stop: PAGE_ROWS });
  const query = useAnswer<Page<unknown>>(name, { ...params, ...span });
  const want = useCallback((first: number, last: number) => {
    const start = Math.max(0, Math.floor(first / PAGE_STEP) - 1) * PAGE_STEP;
    const stop = Math.max(start + PAGE_ROWS, Math.ceil(last / PAGE_STEP) * PAGE_STEP);
    setSpan((old) => (old.start === start && old.stop === stop ? old : { start, stop }));
  }, []);
  const { data } = query;
  return { ...query, total: data?.total ?? 0, at: (index) => data?.rows[index - data.start], want };
}

/** Rows that are all at hand, for a `Table`. */
export function localRows<Row>(rows: Row[]): Rows<Row> {
  return { data: { total: rows.length, start: 0, rows }, total: rows.length, at: (i) => rows[i], loading: false };
}

/** A function that makes a request for its effect. A failure is shown in the widget, and gives `undefined`. */
export function useCall(): Call {
  return useRequest() as Call;
}

function useRequest() {
  const { source, report } = useShell();
  return useCallback(
    async (name: string, params: Params = {}) => {
      const reply = await source.request(name, params);
      if (reply.error && source.connection !== "dead") report(reply.error);
      return reply.value;
    },
    [source, report],
  );
}

/** A panel's trait. A new value shows at once; the kernel gets the latest, one request at a time. */
export function useSetting<Panel extends PanelName, Name extends keyof KernelSettings[Panel]>(
  panel: Panel,
  name: Name,
): [KernelSettings[Panel][Name], (value: KernelSettings[Panel][Name]) => void];
export function useSetting<T>(panel: string, name: string): [T, (value: T) => void] {
  const call = useRequest();
  const settled = usePanel(panel)?.settings[name] as T;
  const [unsent, setUnsent] = useState<{ value: T } | null>(null);
  const latest = useRef(unsent);
  const set = async (value: T) => {
    const isSending = latest.current !== null;
    latest.current = { value };
    setUnsent(latest.current);
    if (isSending) return;
    for (let sent = null; sent !== latest.current; ) {
      sent = latest.current;
      await call(`${panel}.set_setting`, { name, value: sent.value });
    }
    latest.current = null;
    setUnsent(null);
  };
  return [unsent ? unsent.value : settled, set];
}

export type Job = JobStatus & { cancel(): void };

/** A background job of a panel. The data source polls while any is running. */
export function useJob(panel: PanelName, name: string): Job {
  const call = useRequest();
  return { ...(usePanel(panel)?.jobs[name] ?? IDLE), cancel: () => call(`${panel}.cancel_job`, { name }) };
}

/** The value of a facet's filter, if it is set. */
export function useFilter<T>(facet: string): T | undefined {
  return useShell().state.header.filters.find((filter) => filter.facet === facet)?.value as T | undefined;
}
