// Made by scripts/messages.py from InspectorPanel. Do not edit.

export interface TensorFacts {
  shape: number[];
  dtype: string;
  stride: number[];
  layout: string;
  numel: number;
  nbytes: number;
  kind: string;
  file: string;
  tied_to: string | null;
  quantization: string | null;
  helper_of: string | null;
  offset: number;
  has_values: boolean;
  native_name: string | null;
  true_shape: number[] | null;
  parameter: string | null;
}

export interface Distribution {
  edges: ArrayLike<number>;
  counts: ArrayLike<number>;
  nan: number;
  inf: number;
  zero: number;
  finite: number;
  min: number;
  max: number;
  mean: number;
  std: number;
  bad: string;
  stops: number[][];
}

export interface Slice {
  values: ArrayLike<number>;
  shape: [number, number];
  axes: [number, number];
  index: number[];
  steps: [number, number];
  domain: [number, number];
  shifts: ArrayLike<number>;
  digits: string[];
}

declare global {
  interface KernelRequests {
    "inspector.cancel_job": { params: { name: string }; reply: null };
    "inspector.facts": { params: { key: string }; reply: TensorFacts };
    "inspector.histogram": { params: { key: string; dequantize?: boolean }; reply: Distribution | null };
    "inspector.read_again": { params: Record<string, never>; reply: null };
    "inspector.set_setting": { params: { name: string; value: unknown }; reply: null };
    "inspector.slice": { params: { key: string; dequantize?: boolean; axes?: number[] | null; index?: number[] | null; zoom?: boolean }; reply: Slice };
  }
  interface KernelSettings {
    inspector: {
    };
  }
}
