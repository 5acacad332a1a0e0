// Decodes what ckpt_widgets/widgets/base/wire.py encodes.
import { type Params, type Reply, requestKey } from "@kit";

const ARRAYS = {
  uint8: Uint8Array,
  int32: Int32Array,
  uint32: Uint32Array,
  float32: Float32Array,
  float64: Float64Array,
};

export type Buffers = (ArrayBufferView | ArrayBuffer)[];

export interface Recording {
  replies: (Reply & { name: string; params: Params })[];
  buffers: Buffers;
}

export function decode(value: unknown, buffers: Buffers): unknown {
  if (value === null || typeof value !== "object") return value;
  if (Array.isArray(value)) return value.map((item) => decode(item, buffers));
  const fields = value as Params;
  if ("$number" in fields) return Number(fields.$number);
  if ("$array" in fields) {
    // Copied, because a host's view may start at any byte and a typed array must be aligned.
    const view = buffers[fields.buffer as number];
    const bytes = ArrayBuffer.isView(view)
      ? view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength)
      : view;
    return new ARRAYS[fields.$array as keyof typeof ARRAYS](bytes as ArrayBuffer);
  }
  if ("$rows" in fields) {
    const columns = Object.entries(decode(fields.columns, buffers) as Record<string, ArrayLike<unknown>>);
    const row = (index: number) => Object.fromEntries(columns.map(([name, column]) => [name, column[index]]));
    return Array.from({ length: fields.$rows as number }, (_, index) => row(index));
  }
  return Object.fromEntries(Object.entries(fields).map(([name, item]) => [name, decode(item, buffers)]));
}

/** Looks requests up in a recording. */
export function replayer({ replies, buffers }: Recording): (name: string, params: Params) => Reply | undefined {
  const byKey = new Map(replies.map((reply) => [requestKey(reply.name, reply.params), reply]));
  return (name, params) => {
    const reply = byKey.get(requestKey(name, params));
    return reply && { ...reply, value: decode(reply.value, buffers) };
  };
}
