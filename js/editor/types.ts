/** The replies of ckpt_widgets/widgets/editor/panel.py. */
import type { Page, Tone } from "@kit";

export const STATUSES = {
  error: { text: "error", tone: "error" },
  collision: { text: "collision", tone: "error" },
  shape_mismatch: { text: "shape mismatch", tone: "error" },
  unexpected: { text: "unexpected", tone: "warning" },
  missing: { text: "missing", tone: "warning" },
  dtype_mismatch: { text: "dtype mismatch", tone: "info" },
  dropped: { text: "dropped", tone: "neutral" },
  ok: { text: "ok", tone: "ok" },
} satisfies Record<string, { text: string; tone: Tone }>;

export type Status = keyof typeof STATUSES;

export interface Side {
  name: string;
  keys: number;
  shared: number;
  prefixes: { name: string; count: number; share: number }[];
}

export interface PlanRow {
  /** What a folded row is known by. */
  name?: string;
  label: string;
  sources: string[];
  sourceCount: number;
  count: number;
  /** A real key of the row, and its first source. */
  key: string;
  source: string;
  shape: number[] | null;
  targetShape: number[] | null;
  dtype: string | null;
  targetDtype: string | null;
  status: Status;
  hint: string;
  /** The kind of op that would mend its shape. */
  fix: string;
  rules: number[];
  isOpen?: boolean;
  isMember?: boolean;
}

export interface PrefixGroup {
  prefix: string;
  count: number;
  hidden: number;
  entries: { label: string; key: string; count: number; shape: number[]; rules: number[] }[];
}

export interface PlanNotice {
  kind: string;
  message: string;
  line: number;
  level: "warning" | "note";
  offer: string;
  replaces: boolean;
}

export interface Mistake {
  line: number;
  column: number;
  endColumn: number;
  cause: string;
}

export interface Screen {
  version: number;
  /** Rules that were set elsewhere. */
  text?: string | null;
  /** Rules that were set elsewhere, and that the typed text has just replaced. */
  displaced?: string | null;
  mistakes: Mistake[];
  matches: [line: number, keys: number][];
  notices: PlanNotice[];
  moreNotices: number;
  counts: Record<Status, number>;
  coverage: [filled: number, total: number];
  pending: number;
  page: Page<PlanRow>;
  unexpected: PrefixGroup[];
  missing: PrefixGroup[];
  file: { path: string; isSaved: boolean } | null;
}

export interface Opening {
  source: Side;
  target: Side | null;
  screen: Screen;
}

export interface Option {
  label: string;
  rule: string;
  parts: string;
  groups: number;
}

export interface Remedy {
  label: string;
  question: string;
  options: Option[];
  /** The number of a line that it takes the place of, or 0. */
  removes: number;
}

/** `base` is the text that they were worked out for. */
export interface Remedies {
  remedies: Remedy[];
  base: string;
}

export interface Detail extends PlanRow, Remedies {
  traceback: string | null;
  way: { line: number; rule: string; keys: string[]; keyCount: number; shape: number[] | null; dtype: string }[];
}

export interface Alternative {
  label: string;
  text: string;
}

export interface Suggestion {
  rule: string;
  text: string;
  evidence: string;
  reason: string;
  confidence: number;
  check: string;
  tensors: number;
  alternatives: Alternative[];
  needs: number[];
}
