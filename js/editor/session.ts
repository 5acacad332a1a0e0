/** Keeps the typed text, the kernel's rules and the screen in step. */
import type { DataSource, Params, Reply } from "@kit";
import { CodeBox, type Completions } from "./codebox";
import type { Screen } from "./types";

export interface Wanted {
  status: string;
  search: string;
  line: number;
}

/** What the user has chosen to look at. */
export interface Outlook {
  wanted: Wanted;
  /** Rule lines to try below the typed ones. */
  preview: string;
  unfolded: string[];
  start: number;
  stop: number;
}

export const PAGE_ROWS = 40;

export function appended(text: string, lines: string): string {
  return `${text}${text && !text.endsWith("\n") ? "\n" : ""}${lines}\n`;
}

/**
 * One request is in flight at a time, and it carries the latest text. The kernel's text is taken over only when
 * nothing typed is waiting to go, so no reply, however late, replaces a keystroke.
 */
export class Session {
  readonly box: CodeBox;
  /** The text that `screen` is about. */
  planned: string;
  outlook: Outlook = {
    wanted: { status: "", search: "", line: 0 },
    preview: "",
    unfolded: [],
    start: 0,
    stop: PAGE_ROWS,
  };
  displaced: string | null = null;
  error = "";
  onChange = () => {};
  onEdit = (_text: string) => {};
  onSave = () => {};

  private seen: number;
  private isUnsent = false;
  private isStale = false;
  private exchange: Promise<void> | null = null;

  constructor(
    private readonly source: DataSource,
    root: ShadowRoot,
    public screen: Screen,
    private revision: number,
  ) {
    this.seen = this.screen.version;
    this.box = new CodeBox(this.screen.text ?? "", root, {
      edited: () => {
        this.isUnsent = true;
        this.onEdit(this.box.text);
        this.look({ preview: "" });
      },
      moved: () => {
        const { wanted } = this.outlook;
        if (wanted.line && wanted.line !== this.box.line) this.filter({ line: this.box.line });
        this.onChange();
      },
      save: () => this.onSave(),
      complete: async (above, typed) =>
        (await source.request("editor.complete", { above, typed })).value as Completions,
    });
    this.planned = this.box.text;
    this.box.mark(this.screen);
  }

  /** Whether the cursor's line, or a previewed one, is among the lines that touched a row. */
  touches(lines: number[]): boolean {
    if (this.screen.mistakes.length) return false;
    if (!this.outlook.preview) return lines.includes(this.box.line);
    const firstPreviewed = appended(this.planned, "").split("\n").length - 1;
    return lines.some((line) => line >= firstPreviewed);
  }

  look(change: Partial<Outlook>): void {
    this.outlook = { ...this.outlook, ...change };
    this.isStale = true;
    this.settle();
    this.onChange();
  }

  filter(change: Partial<Wanted>): void {
    this.look({ wanted: { ...this.outlook.wanted, ...change } });
  }

  /** Resolves once the kernel has the text, and the screen is its answer. */
  settle(): Promise<void> {
    if (!this.exchange && this.isBehind()) this.exchange = this.catchUp();
    return this.exchange ?? Promise.resolve();
  }

  /** Puts in a text that was worked out from `base`, unless the user has typed since. */
  rewrite(base: string, text: string): boolean {
    const isFresh = base === this.box.text;
    if (isFresh) this.box.write(text);
    return isFresh;
  }

  private latestRevision(): number {
    return this.source.state.panels.find(({ name }) => name === "editor")?.revision ?? 0;
  }

  private isBehind(): boolean {
    return this.source.connection !== "dead" && (this.isStale || this.revision < this.latestRevision());
  }

  private async catchUp(): Promise<void> {
    do {
      const typed = this.isUnsent ? this.box.text : null;
      this.isUnsent = this.isStale = false;
      const params: Params = { ...this.outlook, typed, seen: this.seen };
      const reply = (await this.source.request("editor.screen", params)) as Reply<Screen>;
      this.revision = reply.revision ?? this.latestRevision();
      this.error = this.source.connection === "dead" ? "" : (reply.error ?? "");
      if (reply.value) this.show(reply.value, typed);
      else this.isUnsent ||= typed !== null;
      this.onChange();
    } while (this.isBehind());
    this.exchange = null;
  }

  private show(screen: Screen, typed: string | null): void {
    const incoming = screen.text ?? null;
    // Left unseen, these rules come back as `displaced` when the typed text replaces them.
    if (incoming !== null && this.isUnsent) return;
    if (incoming !== null) this.box.adopt(incoming);
    this.displaced = screen.displaced ?? this.displaced;
    this.screen = screen;
    this.seen = screen.version;
    this.planned = typed ?? (incoming === null ? this.planned : this.box.text);
    if (!this.isUnsent) this.box.mark(screen);
  }
}
