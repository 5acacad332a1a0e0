// Made by scripts/messages.py from PickerPanel. Do not edit.

export interface Listing extends Page<Entry> {
  folder: string;
  parent: string | null;
  is_confined: boolean;
  models: [string, string][];
}

export interface Page<Row> {
  total: number;
  start: number;
  rows: Row[];
}

export interface Entry {
  name: string;
  path: string;
  is_folder: boolean;
  nbytes: number | null;
}

declare global {
  interface KernelRequests {
    "picker.browse": { params: { path: string }; reply: null };
    "picker.cancel_job": { params: { name: string }; reply: null };
    "picker.listing": { params: { start: number; stop: number }; reply: Listing };
    "picker.open": { params: { role: "source" | "target" | "compare" | "base"; path: string }; reply: null };
    "picker.open_model": { params: { role: "source" | "target" | "compare" | "base"; name: string }; reply: null };
    "picker.set_setting": { params: { name: string; value: unknown }; reply: null };
  }
  interface KernelSettings {
    picker: {
    };
  }
}
