/** Keeps the typed text, the kernel's rules and the screen in step. */
import { ask, type DataSource } from "@kit";
import type { Outlook, Proposal, Screen, Span, Wanted } from "../messages/editor.generated";
import { CodeBox } from "./codebox";

export type List = "plan" | "source" | "target";

/** How many lines of each list are fetched at a time. */
export const LINES = { plan: 40, source: 120, target: 120 };

const PAUSE_MS = 400;

const firstSpan = (list: List): Span => ({ toggled: [], start: 0, stop: LINES[list] });

function appended(text: string, lines: string): string {
  return `${text}${text && !text.endsWith("\n") ? "\n" : ""}${lines}\n`;
}

export function applied(rules: string, { text, replaces }: Pick<Proposal, "text" | "replaces">): string {
  if (!replaces) return appended(rules, text);
  const lines = rules.split("\n").map((old, index) => (index + 1 === replaces ? text : old));
  return lines.join("\n") + (replaces === lines.length ? "\n" : "");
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
    plan: firstSpan("plan"),
    source: firstSpan("source"),
    target: firstSpan("target"),
  };
  displaced: string | null = null;
  error = "";
  onChange = () => {};
  onEdit = () => {};
  onSave = () => {};
  /** Gets unsaved rules that a load has replaced. */
  onReplace = (_text: string) => {};
  /** Gets the text at each edit. */
  onType = (_text: string) => {};

  private seen: number;
  /** How deep in the undo history the text was read from its file. */
  private loadedAt = 0;
  private pause?: number;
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
        if (this.box.undoDepth < this.loadedAt) {
          this.loadedAt = 0;
          ask(source, "editor.disown_file", {});
        }
        this.onEdit();
        this.onType(this.box.text);
        this.look({ preview: "" });
      },
      moved: () => {
        const { wanted } = this.outlook;
        if (wanted.line && wanted.line !== this.box.line) this.filter({ line: this.box.line });
        this.onChange();
      },
      save: () => this.onSave(),
      complete: async (above, typed) => (await ask(source, "editor.complete", { above, typed })).value,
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
    clearTimeout(this.pause);
    this.isStale = true;
    this.settle();
    this.onChange();
  }

  filter(change: Partial<Wanted>): void {
    this.look({ wanted: { ...this.outlook.wanted, ...change } });
  }

  /** Opens or closes a line of a list. */
  toggle(list: List, name: string): void {
    const span = this.outlook[list];
    const others = span.toggled.filter((each) => each !== name);
    this.look({ [list]: { ...span, toggled: others.length < span.toggled.length ? others : [...others, name] } });
  }

  /** Says which lines of a list are in view. */
  want(list: List, first: number, last: number): void {
    const span = this.outlook[list];
    const start = Math.max(0, first - LINES[list] / 4);
    if (first < span.start || last > span.stop) this.look({ [list]: { ...span, start, stop: start + LINES[list] } });
  }

  /** The text is now that of a file. Undoing past this point gives a text that has nothing to do with the file. */
  markLoaded(): void {
    this.loadedAt = this.box.undoDepth;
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
      const reply = await ask(this.source, "editor.screen", { outlook: this.outlook, typed, seen: this.seen });
      this.revision = reply.revision ?? this.latestRevision();
      this.error = this.source.connection === "dead" ? "" : (reply.error ?? "");
      if (reply.value) this.show(reply.value, typed);
      else this.isUnsent ||= typed !== null;
      this.onChange();
    } while (this.isBehind());
    this.exchange = null;
  }

  private show(screen: Screen, typed: string | null): void {
    const incoming = screen.text;
    // Left unseen, these rules come back as `displaced` when the typed text replaces them.
    if (incoming !== null && this.isUnsent) return;
    if (incoming !== null) this.box.adopt(incoming);
    if (incoming !== null && screen.file?.is_saved) this.markLoaded();
    this.displaced = screen.displaced ?? this.displaced;
    this.screen = screen;
    clearTimeout(this.pause);
    if (screen.lacks_numbers) this.pause = setTimeout(() => this.look({}), PAUSE_MS);
    this.seen = screen.version;
    this.planned = typed ?? (incoming === null ? this.planned : this.box.text);
    if (!this.isUnsent) this.box.mark(screen);
  }
}
