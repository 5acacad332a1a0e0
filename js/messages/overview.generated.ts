// Made by scripts/messages.py from OverviewPanel. Do not edit.

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface FileRow {
  file: string;
  format: string;
  nbytes: number;
  tensors: number;
  error: string | null;
}

export interface MetadataRow {
  name: string;
  value: string;
}

export interface Summary {
  kind: Part[];
  dtype: Part[];
  quantized: number;
  formats: string[];
  files: number;
  problems: string[];
}

export interface Part {
  name: string;
  tensors: number;
  params: number;
  nbytes: number;
  share: number;
}

declare global {
  interface KernelRequests {
    "overview.cancel_job": { params: { name: string }; reply: null };
    "overview.files": { params: { start: number; stop: number }; reply: Page<FileRow> };
    "overview.metadata": { params: { start: number; stop: number }; reply: Page<MetadataRow> };
    "overview.set_setting": { params: { name: string; value: unknown }; reply: null };
    "overview.summary": { params: Record<string, never>; reply: Summary };
  }
  interface KernelSettings {
    overview: {
    };
  }
}
