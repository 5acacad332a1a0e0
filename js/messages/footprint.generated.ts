// Made by scripts/messages.py from FootprintPanel. Do not edit.

export interface WhatIf {
  params: number;
  nbytes: number;
  compression: number;
  params_before: number;
  nbytes_before: number;
}

export interface ModulesPage extends Page<ModuleRow> {
  depth: number;
  deepest: number;
  largest: number;
}

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface ModuleRow {
  module: string;
  params: number;
  share: number;
  nbytes: number;
  fp32: number;
  fp16: number;
  int8: number;
  int4: number;
}

declare global {
  interface KernelRequests {
    "footprint.cancel_job": { params: { name: string }; reply: null };
    "footprint.estimate": { params: Record<string, never>; reply: WhatIf };
    "footprint.pick": { params: { module: string }; reply: null };
    "footprint.rows": { params: { start: number; stop: number }; reply: ModulesPage };
    "footprint.set_setting": { params: { name: string; value: unknown }; reply: null };
  }
  interface KernelSettings {
    footprint: {
      depth: number | null;
      precision: "stored" | "fp32" | "fp16" | "int8" | "int4";
      prune: number;
    };
  }
}
