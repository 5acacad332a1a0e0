// Made by scripts/messages.py from FootprintPanel. Do not edit.

export interface Cost {
  nbytes: number;
  nbytes_before: number;
  rel_l2: number;
  quantized: number;
  kept: number;
  non_finite: number;
  note: string;
  is_outdated: boolean;
  rules: string;
}

export interface WhatIf {
  params: number;
  nbytes: number;
  compression: number;
  params_before: number;
  nbytes_before: number;
}

export interface Exported {
  path: string;
  exists: boolean;
  report: string;
}

export interface RankingPage extends Page<WeightRow> {
  largest: number;
}

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface WeightRow {
  key: string;
  module: string;
  rel_l2: number;
  stored: number;
  nbytes: number;
  is_kept: boolean;
}

export interface ModulesPage extends Page<ModuleRow> {
  depth: number;
  deepest: number;
  largest: number;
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
    "footprint.cost": { params: Record<string, never>; reply: Cost | null };
    "footprint.estimate": { params: Record<string, never>; reply: WhatIf };
    "footprint.exported": { params: Record<string, never>; reply: Exported | null };
    "footprint.keep": { params: { key: string | null; is_kept: boolean }; reply: null };
    "footprint.pick": { params: { module: string }; reply: null };
    "footprint.ranking": { params: { start: number; stop: number }; reply: RankingPage };
    "footprint.rows": { params: { start: number; stop: number }; reply: ModulesPage };
    "footprint.set_setting": { params: { name: string; value: unknown }; reply: null };
    "footprint.start_export": { params: { path: string; overwrite: boolean }; reply: null };
    "footprint.start_measuring": { params: Record<string, never>; reply: null };
  }
  interface KernelSettings {
    footprint: {
      depth: number | null;
      precision: "stored" | "fp32" | "fp16" | "int8" | "int4";
      prune: number;
      scheme: "int8" | "float8" | "int4";
    };
  }
}
