// Made by scripts/messages.py from HeaderPanel. Do not edit.

export interface ViewState {
  version: number;
  searchable: boolean;
  header: HeaderState;
  panels: PanelState[];
  choices: Choice[];
}

export interface HeaderState {
  name: string;
  group: string;
  groups: [string, number][];
  backends: string[];
  problems: number;
  whole: Totals;
  selected: Totals;
  filters: Chip[];
}

export interface Totals {
  tensors: number;
  params: number;
  nbytes: number;
  tied: number;
  unit: string;
  masks: number;
}

export interface Chip {
  facet: string;
  label: string;
  value: unknown;
}

export interface PanelState {
  name: string;
  title: string;
  revision: number;
  generation: number;
  badge: [string, "error" | "warning" | "info" | "ok" | "neutral"] | null;
  settings: Record<string, unknown>;
  jobs: Record<string, JobStatus>;
}

export interface JobStatus {
  state: "idle" | "running" | "done" | "cancelled" | "failed";
  done: number;
  total: number;
  error: string;
}

export interface Choice {
  role: "source" | "target" | "compare" | "base";
  current: string;
}

declare global {
  interface KernelRequests {
    "header.cancel_job": { params: { name: string }; reply: null };
    "header.clear": { params: { facets: string[] }; reply: null };
    "header.open_group": { params: { group: string }; reply: null };
    "header.pick": { params: { column: string; value: unknown }; reply: null };
    "header.poll": { params: Record<string, never>; reply: null };
    "header.search": { params: { text: string; mode?: string }; reply: null };
    "header.set_setting": { params: { name: string; value: unknown }; reply: null };
  }
  interface KernelSettings {
    header: {
      tab: string;
    };
  }
}
