/** The CodeMirror editor, and the few things that the rest of the panel does to it. */
import {
  acceptCompletion,
  autocompletion,
  type CompletionContext,
  type CompletionResult,
  completionStatus,
  moveCompletionSelection,
  selectedCompletion,
} from "@codemirror/autocomplete";
import { defaultKeymap, history, historyKeymap, isolateHistory, undoDepth } from "@codemirror/commands";
import { type Diagnostic, setDiagnostics } from "@codemirror/lint";
import { Annotation, type Text } from "@codemirror/state";
import { EditorView, highlightActiveLine, keymap, lineNumbers, placeholder, tooltips } from "@codemirror/view";
import type { Completions, Screen } from "../messages/editor.generated";
import { ruleLanguage } from "./language";
import { matchCounts, setCounts } from "./marks";

interface Listeners {
  edited(): void;
  moved(): void;
  save(): void;
  complete(above: string, typed: string): Promise<Completions | undefined>;
}

const fromKernel = Annotation.define<boolean>();
const EXAMPLE = "One rule a line, such as:  blocks.{i}.attn -> layers.{i}.attention";

export class CodeBox {
  readonly view: EditorView;

  constructor(text: string, root: ShadowRoot, on: Listeners) {
    const complete = async ({ state, pos, explicit }: CompletionContext): Promise<CompletionResult | null> => {
      const line = state.doc.lineAt(pos);
      const typed = state.sliceDoc(line.from, pos);
      if (!explicit && !/[\w.^]$|(\||->) $/.test(typed)) return null;
      const found = await on.complete(state.sliceDoc(0, line.from), typed);
      const options = found?.options.filter(({ label }) => label !== found.word);
      return found && options ? { from: pos - found.word.length, options, filter: false } : null;
    };
    const save = () => {
      on.save();
      return true;
    };
    this.view = new EditorView({
      doc: text,
      root,
      extensions: [
        lineNumbers(),
        matchCounts,
        ruleLanguage,
        history(),
        highlightActiveLine(),
        placeholder(EXAMPLE),
        EditorView.lineWrapping,
        tooltips({ position: "absolute" }),
        // Nothing is selected at first, so Enter after a finished word starts a new line.
        autocompletion({ override: [complete], selectOnOpen: false, icons: false, interactionDelay: 0 }),
        keymap.of([{ key: "Tab", run: acceptFirst }, { key: "Mod-s", run: save }, ...defaultKeymap, ...historyKeymap]),
        EditorView.contentAttributes.of({ "aria-label": "Rules", tabindex: "0" }),
        EditorView.updateListener.of(({ docChanged, selectionSet, transactions }) => {
          if (docChanged && !transactions.some((each) => each.annotation(fromKernel))) on.edited();
          if (docChanged || selectionSet) on.moved();
        }),
      ],
    });
  }

  get text(): string {
    return this.view.state.doc.toString();
  }

  get line(): number {
    return this.view.state.doc.lineAt(this.view.state.selection.main.head).number;
  }

  get undoDepth(): number {
    return undoDepth(this.view.state);
  }

  /** Puts in a whole new text as one step of undo, and leaves the cursor on the last line that changed. */
  write(text: string): void {
    const changes = difference(this.text, text);
    const anchor = changes.from + changes.insert.replace(/\n$/, "").length;
    this.view.dispatch({
      changes,
      selection: { anchor },
      scrollIntoView: true,
      annotations: isolateHistory.of("full"),
    });
    if (!isTypingElsewhere()) this.view.focus();
  }

  /** Takes over rules that were set elsewhere. Undo brings back what was here. */
  adopt(text: string): void {
    if (text === this.text) return;
    const annotations = [fromKernel.of(true), isolateHistory.of("full")];
    this.view.dispatch({ changes: difference(this.text, text), annotations });
  }

  goTo(line: number): void {
    const { doc } = this.view.state;
    this.view.dispatch({ selection: { anchor: doc.line(Math.min(line, doc.lines)).to }, scrollIntoView: true });
    this.view.focus();
  }

  /** Shows a screen's errors, warnings and counts. It must be the screen of the text that is here. */
  mark(screen: Screen): void {
    const { state } = this.view;
    // With an error, the plan is that of an older text, whose lines may have moved.
    const effects = screen.mistakes.length ? [] : [setCounts.of(screen.matches)];
    this.view.dispatch(setDiagnostics(state, diagnostics(screen, state.doc)), { effects });
  }
}

function acceptFirst(view: EditorView): boolean {
  if (completionStatus(view.state) !== "active") return false;
  if (!selectedCompletion(view.state)) moveCompletionSelection(true)(view);
  return acceptCompletion(view);
}

function diagnostics({ mistakes, notices }: Screen, doc: Text): Diagnostic[] {
  const span = (number: number, column: number, endColumn: number) => {
    const { from, text } = doc.line(Math.min(number, doc.lines));
    // Python counts code points.
    const offset = (at: number) => from + [...text].slice(0, Math.max(at - 1, 0)).join("").length;
    return { from: offset(column), to: offset(Math.max(column, endColumn)) };
  };
  if (mistakes.length) {
    return mistakes.map((m) => ({ ...span(m.line, m.column, m.end_column), severity: "error", message: m.cause }));
  }
  return notices
    .filter(({ line, level }) => line && level === "warning")
    .map(({ line, message }) => ({ ...span(line, 1, Infinity), severity: "warning", message }));
}

function difference(old: string, text: string): { from: number; to: number; insert: string } {
  const most = Math.min(old.length, text.length);
  let start = 0;
  let end = 0;
  while (start < most && old[start] === text[start]) start += 1;
  while (end < most - start && old.at(-1 - end) === text.at(-1 - end)) end += 1;
  return { from: start, to: old.length - end, insert: text.slice(start, text.length - end) };
}

/** A text may come long after the click that asked for it. The form that loads one closes, so it does not count. */
function isTypingElsewhere(): boolean {
  let focused = document.activeElement;
  while (focused?.shadowRoot?.activeElement) focused = focused.shadowRoot.activeElement;
  return Boolean(focused?.matches(":read-write") && !focused.closest(".editor-drawer"));
}
