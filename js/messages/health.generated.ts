// Made by scripts/messages.py from HealthPanel. Do not edit.

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface FindingRow {
  key: string;
  label: string;
  severity: "error" | "warning" | "note";
  message: string;
  opens: string;
}

export interface StatisticsRow {
  key: string;
  nan: number;
  inf: number;
  zero: number;
  min: number;
  max: number;
  mean: number;
  std: number;
  norm: number;
}

export interface HealthSummary {
  nbytes: number;
  starts_itself: boolean;
  stage: string;
  verdict: Verdict | null;
}

export interface Verdict {
  sentence: string;
  tone: "error" | "warning" | "info" | "ok" | "neutral";
  has_alarms: boolean;
  scanned: number;
  moments: number;
  unjudged: number;
  kinds: FindingCount[];
}

export interface FindingCount {
  finding: string;
  label: string;
  count: number;
  severity: "error" | "warning" | "note";
}

export interface UnjudgedRow {
  key: string;
  reason: string;
}

declare global {
  interface KernelRequests {
    "health.cancel_job": { params: { name: string }; reply: null };
    "health.pick": { params: { finding: string }; reply: null };
    "health.rows": { params: { start: number; stop: number }; reply: Page<FindingRow> };
    "health.scan": { params: Record<string, never>; reply: null };
    "health.set_setting": { params: { name: string; value: unknown }; reply: null };
    "health.statistics": { params: { by: string; descending: boolean; start: number; stop: number }; reply: Page<StatisticsRow> };
    "health.summary": { params: Record<string, never>; reply: HealthSummary };
    "health.tensor": { params: { key: string }; reply: FindingRow[] };
    "health.unjudged": { params: { start: number; stop: number }; reply: Page<UnjudgedRow> };
  }
  interface KernelSettings {
    health: {
    };
  }
}
