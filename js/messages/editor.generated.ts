// Made by scripts/messages.py from EditorPanel. Do not edit.

export interface Proposals {
  base: string;
  proposals: Proposal[];
}

export interface Proposal {
  label: string;
  text: string;
  replaces: number;
  question: string;
  options: Proposal[];
  parts: string;
  groups: number;
  evidence: string;
  confidence: number;
  tensors: number;
  needs: number[];
}

export interface Completions {
  word: string;
  options: Completion[];
}

export interface Completion {
  label: string;
  detail: string;
  info: string;
}

export interface Detail {
  row: PlanLine;
  traceback: string;
  way: Step[];
  fixes: Proposals;
}

export interface PlanLine {
  label: string;
  key: string;
  source: string;
  sources: string[];
  source_count: number;
  shape: number[] | null;
  target_shape: number[] | null;
  dtype: string | null;
  target_dtype: string | null;
  status: "error" | "collision" | "shape_mismatch" | "unexpected" | "missing" | "dtype_mismatch" | "dropped" | "ok";
  hint: string;
  fix: string;
  rules: number[];
  is_proven: boolean;
  is_member: boolean;
  name: string;
  count: number;
  numbers: string;
  is_open: boolean;
}

export interface Step {
  line: number;
  rule: string;
  keys: string[];
  key_count: number;
  shape: number[];
  dtype: string;
}

export interface Exported {
  exists: string;
  error: string;
  report: string;
  needs_a_look: boolean;
  asks_about_missing: boolean;
}

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface LayerRow {
  layer: string;
  error: number;
  status: string;
  rules: number[];
}

export interface Outlook {
  wanted: Wanted;
  preview: string;
  plan: Span;
  source: Span;
  target: Span;
}

export interface Wanted {
  status: string;
  search: string;
  line: number;
}

export interface Span {
  toggled: string[];
  start: number;
  stop: number;
}

export interface Screen {
  editor: string;
  version: number;
  edition: number;
  text: string | null;
  displaced: string | null;
  source: Side;
  target: Side | null;
  mistakes: Mistake[];
  matches: [number, number][];
  notices: PlanNotice[];
  more_notices: number;
  guesses: Guess[];
  counts: Record<string, number>;
  coverage: [number, number];
  pending: number;
  lacks_numbers: boolean;
  page: Page<PlanLine>;
  unexpected: Page<UnmatchedLine>;
  missing: Page<UnmatchedLine>;
  file: FileState | null;
  proof: Proof;
}

export interface Side {
  name: string;
  keys: number;
  shared: number;
  prefixes: Prefix[];
}

export interface Prefix {
  name: string;
  count: number;
  share: number;
}

export interface Mistake {
  line: number;
  column: number;
  end_column: number;
  cause: string;
}

export interface PlanNotice {
  kind: string;
  message: string;
  line: number;
  level: string;
  offer: Proposal | null;
}

export interface Guess {
  line: number;
  why: string;
  state: "fits" | "proven" | "misfit";
  confirmation: Proposal;
}

export interface UnmatchedLine {
  kind: "prefix" | "entry" | "member";
  name: string;
  label: string;
  count: number;
  is_open: boolean;
  key: string;
  numbers: string;
  shape: number[] | null;
  rules: number[];
}

export interface FileState {
  path: string;
  is_saved: boolean;
}

export interface Proof {
  state: "none" | "proven" | "failed" | "stale" | "outdated" | "offered";
  can_run: boolean;
  notes: string[];
  offer: string;
  proven: number;
  first_divergence: number;
}

declare global {
  interface KernelRequests {
    "editor.alternatives": { params: { line: number }; reply: Proposals };
    "editor.cancel_job": { params: { name: string }; reply: null };
    "editor.choose_export": { params: { path: string; options: Record<string, string> }; reply: null };
    "editor.complete": { params: { above: string; typed: string }; reply: Completions };
    "editor.detail": { params: { key: string; source: string; preview?: string }; reply: Detail | null };
    "editor.disown_file": { params: Record<string, never>; reply: null };
    "editor.exported": { params: Record<string, never>; reply: Exported | null };
    "editor.layers": { params: { start: number; stop: number }; reply: Page<LayerRow> };
    "editor.load": { params: { path: string }; reply: string };
    "editor.pair": { params: { source: string; target: string; families?: boolean }; reply: Proposals };
    "editor.port": { params: Record<string, never>; reply: null };
    "editor.save": { params: { path: string; overwrite?: boolean }; reply: boolean };
    "editor.screen": { params: { typed?: string | null; seen?: number; outlook?: Outlook }; reply: Screen };
    "editor.script": { params: Record<string, never>; reply: string };
    "editor.set_setting": { params: { name: string; value: unknown }; reply: null };
    "editor.start_export": { params: { path: string; options: Record<string, string>; overwrite?: boolean }; reply: null };
    "editor.suggest": { params: Record<string, never>; reply: null };
    "editor.suggested": { params: Record<string, never>; reply: Proposals | null };
    "editor.verify": { params: Record<string, never>; reply: null };
  }
  interface KernelSettings {
    editor: {
    };
  }
}
