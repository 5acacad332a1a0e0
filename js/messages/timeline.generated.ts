// Made by scripts/messages.py from TimelinePanel. Do not edit.

export interface Cells {
  labels: string[];
  steps: number[];
  values: ArrayLike<number>;
  flags: ArrayLike<number>;
  flag_names: string[];
  domain: [number, number];
}

export interface Cost {
  nbytes: number;
  starts_itself: boolean;
}

export interface Summary {
  verdict: Verdict;
  unit: string;
  steps: number[];
  loss_name: string;
  losses: (number | null)[];
  has_experts: boolean;
}

export interface Verdict {
  tone: "error" | "warning" | "ok";
  lines: string[];
  first_bad: number | null;
  last_sound: number | null;
}

declare global {
  interface KernelRequests {
    "timeline.average": { params: { first: number; last: number }; reply: number };
    "timeline.cancel_job": { params: { name: string }; reply: null };
    "timeline.cells": { params: { metric: "change" | "norm" | "nonfinite"; rows: "modules" | "experts" }; reply: Cells | null };
    "timeline.cost": { params: Record<string, never>; reply: Cost };
    "timeline.open_diff": { params: { step: number }; reply: null };
    "timeline.open_tensor": { params: { step: number; rows: "modules" | "experts"; label: string }; reply: string };
    "timeline.read": { params: Record<string, never>; reply: null };
    "timeline.set_setting": { params: { name: string; value: unknown }; reply: null };
    "timeline.summary": { params: Record<string, never>; reply: Summary | null };
  }
  interface KernelSettings {
    timeline: {
    };
  }
}
