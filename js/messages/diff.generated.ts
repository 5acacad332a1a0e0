// Made by scripts/messages.py from DiffPanel. Do not edit.

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface TensorRow {
  path: string;
  name: string;
  level: number;
  source: string;
  verdict: "error" | "collision" | "changed" | "reshaped" | "added" | "removed" | "rounding" | "tied" | "mask" | "same";
  problem: string;
  max_abs: number;
  rel_l2: number;
  cosine: number;
  relation: string;
  amount: number;
  differing: number | null;
  norm_a: number;
  shape_a: number[] | null;
  shape_b: number[] | null;
  dtype_a: string | null;
  dtype_b: string | null;
}

export interface ModuleRow {
  counts: Record<string, number>;
  is_frozen: boolean;
  max_abs: number | null;
  rel_l2: number | null;
  path: string;
  name: string;
  level: number;
  is_open: boolean;
}

export interface DiffSummary {
  a: string;
  b: string;
  has_rules: boolean;
  rules_error: string;
  nbytes: number;
  starts_itself: boolean;
  compared: Compared | null;
}

export interface Compared {
  sentence: string;
  tone: "error" | "warning" | "info" | "ok" | "neutral";
  counts: (["error" | "collision" | "changed" | "reshaped" | "added" | "removed" | "rounding" | "tied" | "mask" | "same", number])[];
  stale: string;
}

declare global {
  interface KernelRequests {
    "diff.cancel_job": { params: { name: string }; reply: null };
    "diff.rows": { params: { toggled: string[] | null; start: number; stop: number }; reply: Page<TensorRow | ModuleRow> };
    "diff.run": { params: Record<string, never>; reply: null };
    "diff.set_setting": { params: { name: string; value: unknown }; reply: null };
    "diff.summary": { params: Record<string, never>; reply: DiffSummary };
    "diff.tensor": { params: { key: string }; reply: TensorRow[] };
  }
  interface KernelSettings {
    diff: {
      through_rules: boolean;
      verdict: "" | "error" | "collision" | "changed" | "reshaped" | "added" | "removed" | "rounding" | "tied" | "mask" | "same";
    };
  }
}
