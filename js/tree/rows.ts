import type { Tone } from "@kit";

/** How the kernel knows a node: its place, and its path to show that the place still means the same. */
export interface Place {
  address: number[];
  path: string;
}

export interface TreeRow extends Place {
  /** The parent's row, or -1. */
  parent: number;
  label: string;
  /** Set for a single tensor. */
  key: string | null;
  repeats: number;
  /** Null where there is nothing to open. */
  open: boolean | null;
  tensors: number;
  params: number;
  nbytes: number;
  badges: [label: string, tone: Tone, count: number][];
  /** These are set for tensors, folded or not. */
  shape?: number[];
  dtype?: string;
  kind?: string;
  tied_to?: string | null;
  quantization?: string | null;
  helper_of?: string | null;
}

export interface TreeExtra {
  params: number;
  /** A count that rises each time the kernel wants a row shown, and that row. */
  focus: [moves: number, row: number | null];
  /** The selected tensor. */
  key: string | null;
}

export interface Cell extends Place {
  label: string;
  repeats: number;
  start: number;
  width: number;
  nbytes: number;
  params: number;
  kind: string;
}
