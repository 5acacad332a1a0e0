// Made by scripts/messages.py from ShapesPanel. Do not edit.

export interface ShapesPage extends Page<ShapeRow> {
  largest: number;
}

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface ShapeRow {
  shape: number[];
  count: number;
  params: number;
  nbytes: number;
  share: number;
  examples: string[];
}

declare global {
  interface KernelRequests {
    "shapes.cancel_job": { params: { name: string }; reply: null };
    "shapes.rows": { params: { start: number; stop: number }; reply: ShapesPage };
    "shapes.set_setting": { params: { name: string; value: unknown }; reply: null };
  }
  interface KernelSettings {
    shapes: {
      rank_by: "count" | "nbytes";
    };
  }
}
