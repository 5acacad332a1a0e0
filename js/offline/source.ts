import {
  type DataSource,
  formatShape,
  type Page,
  type Params,
  type ParamsOf,
  type Reply,
  type ReplyOf,
  type RequestName,
  type ViewState,
} from "@kit";
import { decode, type Recording, replayer } from "../shell/wire";
import { SavedOutline } from "./outline";
import { breakdown, estimate, modules, shapes } from "./sizes";
import { countOnce, matcher, sum, type Tensor } from "./tensors";

export interface Saved {
  state: ViewState;
  bundles: DataSource["bundles"];
  recording: Recording;
  tensors: { keys: string[]; codes: number[]; facts: unknown; separator: string };
}

type Span = { start: number; stop: number };
type Queries = { [Name in RequestName]?: (params: ParamsOf<Name>) => ReplyOf<Name> | undefined };
type Actions = { [Name in RequestName]?: (params: ParamsOf<Name>) => void };
type Filter = { label: string; value: unknown; keeps(tensor: Tensor): boolean };

const NEEDS_KERNEL = "A saved page cannot work this out. Open the checkpoint in a notebook.";
const OWN_SETTINGS = /^(header|shapes|footprint)\.set_setting$/;
const ANY_SPAN = { start: undefined, stop: undefined };

const page = <Row>(rows: Row[], { start, stop }: Span) => ({
  total: rows.length,
  start,
  rows: rows.slice(start, stop),
});

/** Answers from the saved frame where a filter matters, and otherwise from the replies that were recorded. */
export class SavedSource implements DataSource {
  state: ViewState;
  readonly connection = "saved";
  readonly bundles: DataSource["bundles"];

  private readonly tensors: Tensor[];
  private readonly byKey: Map<string, Tensor>;
  private readonly separator: string;
  private readonly outline: SavedOutline;
  private readonly replay: DataSource["recorded"];
  private readonly filters = new Map<string, Filter>();
  private readonly listeners = new Set<() => void>();
  private focus = { moves: 0, path: "" };
  private inspected: string | null = null;

  constructor({ state, bundles, recording, tensors }: Saved) {
    this.state = state;
    this.bundles = bundles;
    const replies = recording.replies.map((reply) => ({ ...reply, params: { ...reply.params, ...ANY_SPAN } }));
    this.replay = replayer({ ...recording, replies });
    const facts = decode(tensors.facts, []) as Tensor[];
    this.tensors = tensors.keys.map((key, row) => ({ ...facts[tensors.codes[row]], key }));
    this.byKey = new Map(this.tensors.map((tensor) => [tensor.key, tensor]));
    this.separator = tensors.separator;
    this.outline = new SavedOutline(this.saved("tree.whole"), countOnce(this.tensors));
  }

  recorded = () => undefined;

  async request(name: string, params: Params): Promise<Reply> {
    const revision = this.state.version;
    try {
      const [query, action] = [this.queries[name as RequestName], this.actions[name as RequestName]];
      if (query) return { value: query(params as never), revision };
      if (OWN_SETTINGS.test(name)) this.settings(name.split(".")[0])[params.name as string] = params.value;
      else if (action) action(params as never);
      else return { ...this.replayed(name, params), revision };
      this.publish();
      return {};
    } catch (error) {
      return { error: (error as Error).message, revision };
    }
  }

  subscribe(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  private readonly queries: Queries = {
    "overview.summary": () => ({
      ...this.saved("overview.summary"),
      kind: breakdown(this.selection("kind"), "kind"),
      dtype: breakdown(this.selection("dtype"), "dtype"),
    }),
    "shapes.rows": (span) => {
      const rows = shapes(this.selection("shape"), this.settings("shapes").rank_by);
      return { ...page(rows, span), largest: rows[0]?.share };
    },
    "footprint.rows": (span) => {
      const rows = modules(this.selection("module"), this.depth(), this.separator);
      return { ...this.saved("footprint.rows"), ...page(rows, span), largest: rows[0]?.share };
    },
    "footprint.estimate": () => {
      const { prune, precision } = this.settings("footprint");
      return estimate(this.selection("module"), this.selection(), prune as number, precision as string);
    },
    "tree.rows": (span) => {
      const { sort_by, descending } = this.settings("tree");
      const shown = this.selection("module");
      const lines = this.outline.lines(this.isNarrowed() ? shown : null, sort_by as string, descending as boolean);
      const line = lines.findIndex(({ path }) => path === this.focus.path);
      const focus: [number, number | null] = [this.focus.moves, line < 0 ? null : line];
      return { ...page(lines, span), params: sum(shown).params, focus, key: this.inspected };
    },
    "tree.icicle": () => (this.isNarrowed() ? [] : this.saved("tree.icicle")),
    "inspector.facts": ({ key }) => this.byKey.get(key),
  };

  private readonly actions: Actions = {
    "header.search": ({ text, mode = "auto" }) => {
      const matches = matcher(text.trim(), mode, [
        ...this.byKey.keys(),
        ...this.tensors.flatMap(({ parameter }) => parameter ?? []),
      ]);
      if (text.trim())
        this.filters.set("search", {
          label: text,
          value: { text, mode },
          keeps: ({ key, parameter }) => matches(key) || Boolean(parameter && matches(parameter)),
        });
      else this.filters.delete("search");
    },
    "header.pick": ({ column, value }) => {
      const label = `${column}: ${Array.isArray(value) ? formatShape(value) : value}`;
      this.toggle(column, { label, value, keeps: (tensor) => String(tensor[column]) === String(value) });
    },
    "header.clear": ({ facets }) => {
      for (const facet of facets.length ? facets : this.filters.keys()) this.filters.delete(facet);
    },
    "footprint.pick": ({ module }) => {
      this.pickModule(module, ({ key }) => key === module || key.startsWith(module + this.separator));
    },
    "tree.sort": ({ by, descending }) => Object.assign(this.settings("tree"), { sort_by: by, descending }),
    "tree.expand": ({ everything }) => this.outline.expand(everything),
    "tree.toggle": ({ address }) => {
      for (const { line } of this.outline.wayTo(address).slice(-1)) line.open = !line.open;
    },
    "tree.pick": ({ address, path, reveal }) => {
      const way = this.outline.wayTo(address);
      const keys = new Set(way.length ? this.outline.tensorsOf(way[way.length - 1]).map(({ key }) => key) : [path]);
      for (const { line } of way.filter(({ line }) => line.open !== null))
        line.open = line.path !== this.picked() || line.path !== path;
      if (reveal) this.focus = { moves: this.focus.moves + 1, path };
      this.inspected = (way.length ? way[way.length - 1].line.key : path) ?? null;
      if (this.inspected === null) this.pickModule(path, ({ key }) => keys.has(key));
    },
    "tree.inspect": ({ key }) => {
      this.inspected = key;
    },
    "tree.reveal": ({ key }) => {
      this.focus = { moves: this.focus.moves + 1, path: key };
      this.inspected = key;
    },
  };

  private replayed(name: string, params: Params): Reply {
    const reply = this.replay(name, { ...params, ...ANY_SPAN }) ?? { error: NEEDS_KERNEL };
    if (!reply.value || !("stop" in params)) return reply;
    const table = reply.value as Page<{ key?: string }>;
    const selected = new Set(this.selection().map(({ key }) => key));
    const rows = table.rows.filter(({ key = "" }) => selected.has(key) || !this.byKey.has(key));
    return { value: { ...table, ...page(rows, params as Span) } };
  }

  private saved<Name extends RequestName>(name: Name): ReplyOf<Name> {
    return this.replay(name, {})?.value as ReplyOf<Name>;
  }

  private settings(panel: string): Params {
    return this.state.panels.find(({ name }) => name === panel)?.settings ?? {};
  }

  private depth(): number {
    return (this.settings("footprint").depth as number | null) ?? this.saved("footprint.rows").depth;
  }

  private selection(ignored?: string): Tensor[] {
    const filters = [...this.filters].filter(([facet]) => facet !== ignored);
    return countOnce(this.tensors.filter((tensor) => filters.every(([, { keeps }]) => keeps(tensor))));
  }

  private isNarrowed(): boolean {
    return this.filters.size > Number(this.filters.has("module"));
  }

  private picked(): string {
    return this.filters.get("module")?.value as string;
  }

  private pickModule(path: string, keeps: Filter["keeps"]): void {
    this.toggle("module", { label: path, value: path, keeps });
  }

  private toggle(facet: string, filter: Filter): void {
    if (this.filters.get(facet)?.label === filter.label) this.filters.delete(facet);
    else this.filters.set(facet, filter);
  }

  private publish(): void {
    const { header, panels } = this.state;
    const version = this.state.version + 1;
    // As in the kernel, a picked module gives way to filters that match only outside it.
    if (!this.selection().length && this.selection("module").length) this.filters.delete("module");
    const chosen = this.selection();
    const selected = {
      ...header.whole,
      ...sum(chosen),
      masks: sum(chosen.filter((tensor) => tensor.is_mask)).params,
      tied: chosen.filter((tensor) => tensor.isCopy).length,
    };
    const filters = Array.from(this.filters, ([facet, { label, value }]) => ({ facet, label, value }));
    this.state = {
      ...this.state,
      version,
      header: { ...header, selected, filters },
      panels: panels.map((panel) => ({ ...panel, revision: version })),
    };
    for (const listener of this.listeners) listener();
  }
}
