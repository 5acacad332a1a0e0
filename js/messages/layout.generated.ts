// Made by scripts/messages.py from LayoutPanel. Do not edit.

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface Dimension {
  tensors: string;
  count: number;
  ok: boolean;
  message: string;
}

export interface Layout {
  key: string;
  shape: number[];
  stride: number[];
  expected_stride: number[];
  offset: number;
  layout: string;
  verdict: string;
  storage_nbytes: number;
  note: string;
}

export interface Summary {
  sentence: string;
  blame: string;
  views: number;
  layouts: [string, number][];
  checks: number;
  mismatches: number;
}

export interface Checked {
  rows: Layout[];
  c_safe: boolean;
  c_check: string;
}

declare global {
  interface KernelRequests {
    "layout.cancel_job": { params: { name: string }; reply: null };
    "layout.dimensions": { params: { start: number; stop: number }; reply: Page<Dimension> };
    "layout.rows": { params: { start: number; stop: number }; reply: Page<Layout> };
    "layout.set_setting": { params: { name: string; value: unknown }; reply: null };
    "layout.summary": { params: Record<string, never>; reply: Summary };
    "layout.tensor": { params: { key: string }; reply: Checked };
  }
  interface KernelSettings {
    layout: {
    };
  }
}
