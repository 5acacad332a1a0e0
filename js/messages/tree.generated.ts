// Made by scripts/messages.py from TreePanel. Do not edit.

export interface Cell {
  address: number[];
  label: string;
  path: string;
  repeats: number;
  start: number;
  width: number;
  nbytes: number;
  params: number;
  kind: string;
}

export interface TreePage extends Page<TreeRow> {
  params: number;
  focus: [number, number | null];
  key: string | null;
}

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface TreeRow {
  address: number[];
  path: string;
  example: string;
  parent: number;
  label: string;
  key: string | null;
  repeats: number;
  open: boolean | null;
  tensors: number;
  params: number;
  nbytes: number;
  badges: ([string, "error" | "warning" | "info" | "ok" | "neutral", number])[];
  parameter: string;
  shape: number[] | null;
  dtype: string;
  kind: string;
  tied_to: string | null;
  quantization: string | null;
  helper_of: string | null;
}

export interface SavedTree {
  nodes: SavedNode[];
  badges: ([string, "error" | "warning" | "info" | "ok" | "neutral", ArrayLike<number>])[];
}

export interface SavedNode {
  line: TreeRow;
  children: SavedNode[];
  rows: number[];
}

declare global {
  interface KernelRequests {
    "tree.cancel_job": { params: { name: string }; reply: null };
    "tree.expand": { params: { everything: boolean }; reply: null };
    "tree.icicle": { params: Record<string, never>; reply: Cell[] };
    "tree.inspect": { params: { key: string | null }; reply: null };
    "tree.pick": { params: { address: number[]; path: string; reveal?: boolean }; reply: null };
    "tree.reveal": { params: { key: string }; reply: null };
    "tree.rows": { params: { start: number; stop: number }; reply: TreePage };
    "tree.set_setting": { params: { name: string; value: unknown }; reply: null };
    "tree.sort": { params: { by: string; descending: boolean }; reply: null };
    "tree.toggle": { params: { address: number[]; path: string }; reply: null };
    "tree.whole": { params: Record<string, never>; reply: SavedTree };
  }
  interface KernelSettings {
    tree: {
      descending: boolean;
      fold: boolean;
      sort_by: "name" | "tensors" | "params" | "nbytes";
    };
  }
}
