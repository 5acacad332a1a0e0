// The replies of ckpt_widgets/widgets/lora_panel.py.

export interface Note {
  level: "error" | "warning" | "info";
  text: string;
}

export interface Fit {
  base: string;
  notes: Note[];
  ok: boolean;
  rule: string;
}

export interface Scanned {
  ready: true;
  notes: Note[];
  layout: { text: string; choices: Record<string, string> };
  grids: string[];
  metrics: [name: string, title: string][];
  is_plain: boolean;
  asks_scale: boolean;
  fit: Fit | null;
  export: { text: string; exists?: string } | null;
}

export type Overview = Scanned | { ready: false; error: string; size: string };

interface Layout {
  across: string;
  rows: { id: number; name: string; label: string }[];
  columns: (number | null)[];
  /** 0, or 1 + a place in `flag_names`. */
  flags: Uint8Array;
  flag_names: string[];
}

interface Metric {
  values: Float32Array;
  title: string;
  domain: [number, number];
  is_diverging: boolean;
}

export type Pictures = Layout & { metrics: Record<string, Metric> };
export type Picture = Layout & Metric;

/** A row's id, which a filter does not change, and a column. */
export type Cell = [row: number, column: number];

export interface Figures {
  matrix: string;
  nan: number;
  inf: number;
  zero: number;
  nonzero: number;
  min: number;
  max: number;
  mean: number;
  norm: number;
  effective_rank: number;
  flag: string;
}

export interface Matrix extends Figures {
  key: string;
  shape: number[];
  dtype: string;
  layout: string;
  thumbnail: { values: Float32Array; rows: number; columns: number; limit: number; is_turned: boolean };
  histogram: { counts: Float64Array; edges: Float64Array };
}

export interface Detail {
  module: string;
  expert: number | null;
  rank: number;
  scale: number | null;
  problem: string;
  matrices: Matrix[];
  update: Figures | null;
  singular_values: Float64Array;
  is_spectrum_cut: boolean;
}

export interface RawRow {
  index: string;
  indexed: (number | null)[];
  stored: (number | null)[];
}
