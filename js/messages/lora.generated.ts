// Made by scripts/messages.py from LoraPanel. Do not edit.

export interface BadValues {
  sentences: string[];
  rows: number[];
  shape: number[];
}

export interface Detail {
  module: string;
  expert: number | null;
  rank: number;
  scale: number | null;
  problem: string;
  matrices: Matrix[];
  update: Figures | null;
  singular_values: ArrayLike<number>;
  is_spectrum_cut: boolean;
}

export interface Matrix {
  matrix: string;
  nan: number;
  inf: number;
  zero: number;
  nonzero: number;
  mean: number;
  norm: number;
  effective_rank: number;
  flag: string;
  key: string;
  shape: number[];
  dtype: string;
  layout: string;
  bad_values: string;
  thumbnail: Thumbnail;
  edges: ArrayLike<number>;
  counts: ArrayLike<number>;
}

export interface Thumbnail {
  values: ArrayLike<number>;
  rows: number;
  columns: number;
  limit: number;
  is_turned: boolean;
}

export interface Figures {
  matrix: string;
  nan: number;
  inf: number;
  zero: number;
  nonzero: number;
  mean: number;
  norm: number;
  effective_rank: number;
  flag: string;
}

export interface Scanned {
  ready: true;
  notes: Sentence[];
  layout: Assumptions;
  grids: string[];
  metrics: Record<string, string>;
  is_plain: boolean;
  asks_scale: boolean;
  fit: FitSummary | null;
  written: Record<string, Written>;
  is_outdated: boolean;
}

export interface Sentence {
  level: "error" | "warning" | "info";
  text: string;
}

export interface Assumptions {
  text: string;
  choices: Record<string, string>;
}

export interface FitSummary {
  base: string;
  notes: Sentence[];
  ok: boolean;
  rule: string;
  is_tied: boolean;
}

export interface Written {
  text: string;
  exists: string;
  tone: "error" | "warning" | "info" | "ok" | "neutral";
}

export interface Waiting {
  ready: false;
  error: string;
  size: string;
}

export interface Pictures {
  across: string;
  rows: GridRow[];
  columns: (number | null)[];
  flags: ArrayLike<number>;
  flag_names: string[];
  metrics: Record<string, Picture>;
}

export interface GridRow {
  id: number;
  name: string;
  label: string;
}

export interface Picture {
  title: string;
  values: ArrayLike<number>;
  domain: [number, number];
  is_diverging: boolean;
}

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface RawRow {
  index: string;
  indexed: (number | null)[];
  stored: (number | null)[];
}

declare global {
  interface KernelRequests {
    "lora.bad_values": { params: { across: string; cells: [number, number][]; role: string }; reply: BadValues };
    "lora.cancel_job": { params: { name: string }; reply: null };
    "lora.detail": { params: { across: string; cell: [number, number] }; reply: Detail };
    "lora.merge": { params: { path: string; dtype: string | null; overwrite: boolean }; reply: null };
    "lora.open_saved": { params: { path: string; style: string | null }; reply: null };
    "lora.overview": { params: Record<string, never>; reply: Scanned | Waiting };
    "lora.pictures": { params: { across: string; flagged_only: boolean; matrix: string }; reply: Pictures | null };
    "lora.raw": { params: { across: string; cells: [number, number][]; role: string; start: number; stop: number }; reply: Page<RawRow> };
    "lora.repair": { params: { across: string; cells: [number, number][]; earlier: string; path: string; style: string | null; overwrite: boolean }; reply: null };
    "lora.scan": { params: Record<string, never>; reply: null };
    "lora.scan_again": { params: Record<string, never>; reply: null };
    "lora.set_setting": { params: { name: string; value: unknown }; reply: null };
  }
  interface KernelSettings {
    lora: {
      adapter_rules: string;
      adapter_untie: boolean;
      experts: number | null;
      matrix: "A" | "B" | "BA";
      metric: "norm" | "effective_rank" | "nan" | "inf" | "zero" | "nonzero" | "min" | "max" | "mean";
      order: "auto" | "peft" | "blocks" | "interleaved";
      orientation: "auto" | "standard" | "transposed";
      scale: number | null;
      shared: "auto" | "none" | "A" | "B";
    };
  }
}
