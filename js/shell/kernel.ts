import type { DataSource, Params, Reply, ViewState } from "@kit";
import { type Buffers, decode, type Recording, replayer } from "./wire";

/** The part of anywidget's model that we use. */
export interface Model {
  get(name: string): unknown;
  send(content: unknown): void;
  on(event: string, listener: (...args: never[]) => void): void;
  off(event: string, listener: (...args: never[]) => void): void;
  widget_manager?: { kernel?: { status: string } | null };
}

const TICK_MS = 250;
const WAITING_AFTER_MS = 2500;
const GONE = { error: "The kernel is gone." };

/** The data source of one view of a widget model. */
export class KernelSource implements DataSource {
  state: ViewState;
  connection: DataSource["connection"] = "live";
  readonly bundles: DataSource["bundles"];
  readonly recorded: DataSource["recorded"];

  // Every view of a model, in every browser tab, hears every reply.
  private readonly prefix = Math.random().toString(36).slice(2);
  private asked = 0;
  private timer?: number;
  private readonly pending = new Map<string, { since: number; resolve(reply: Reply): void }>();
  private readonly listeners = new Set<() => void>();
  private readonly events = Object.entries({
    "msg:custom": (message: Reply & { id: string; state?: ViewState }, buffers: Buffers) => {
      const request = this.pending.get(message.id);
      this.pending.delete(message.id);
      if (message.state) this.adopt(message.state);
      if (request) this.connect("live");
      request?.resolve({ ...message, value: decode(message.value, buffers) });
    },
    "change:_state": () => this.adopt(this.model.get("_state") as ViewState),
    comm_live_update: () => this.connect("dead"),
  });

  constructor(private readonly model: Model) {
    this.state = model.get("_state") as ViewState;
    this.bundles = model.get("_bundles") as DataSource["bundles"];
    const replay = replayer(model.get("_first_screen") as Recording);
    // Those replies are about what the widget was made on.
    const isFirst = (request: string) =>
      !this.state.panels.find(({ name }) => request.startsWith(`${name}.`))?.generation;
    this.recorded = (name, params) => (isFirst(name) ? replay(name, params) : undefined);
    for (const [event, listener] of this.events) model.on(event, listener);
    this.timer = setInterval(() => this.tick(), TICK_MS);
  }

  request(name: string, params: Params): Promise<Reply> {
    return new Promise((resolve) => {
      if (this.connection === "dead") return resolve(GONE);
      const id = `${this.prefix}-${this.asked++}`;
      this.pending.set(id, { since: performance.now(), resolve });
      try {
        this.model.send({ id, name, params, version: this.state.version });
      } catch {
        this.connect("dead");
      }
    });
  }

  subscribe(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  dispose(): void {
    clearInterval(this.timer);
    for (const [event, listener] of this.events) this.model.off(event, listener);
  }

  private tick(): void {
    const [oldest] = this.pending.values();
    const isWorking = this.state.panels.some(({ jobs }) => Object.values(jobs).some((job) => job.state === "running"));
    const kernel = this.model.widget_manager?.kernel;
    // anywidget hides whether the model has a comm, as one restored from a file has not; its layout tells the same.
    const isRestored = (this.model.get("layout") as { comm_live?: boolean } | undefined)?.comm_live === false;
    if (isRestored || kernel === null || /dead|restarting/.test(kernel?.status ?? "")) this.connect("dead");
    else if (oldest && performance.now() - oldest.since > WAITING_AFTER_MS) this.connect("waiting");
    else if (!oldest && isWorking) this.request("header.poll", {});
  }

  private adopt(state: ViewState): void {
    if (state.version <= this.state.version) return;
    this.state = state;
    for (const listener of this.listeners) listener();
  }

  private connect(connection: DataSource["connection"]): void {
    if (connection === this.connection || this.connection === "dead") return;
    this.connection = connection;
    if (connection === "dead") {
      clearInterval(this.timer);
      for (const { resolve } of this.pending.values()) resolve(GONE);
      this.pending.clear();
    }
    for (const listener of this.listeners) listener();
  }
}
