import type { DataSource, PanelDefinition } from "@kit";
import * as kit from "@kit";
import * as preact from "preact";
import * as hooks from "preact/hooks";
import * as jsx from "preact/jsx-runtime";

type Factory = (require: (name: string) => unknown, module: { exports: unknown }) => void;

const SHARED: Record<string, unknown> = { "@kit": kit, preact, "preact/hooks": hooks, "preact/jsx-runtime": jsx };

// Each widget has its own copy of this module, so the page's cache has to be global.
const page = globalThis as { ckptWidgetsBundles?: Map<string, Factory> };
page.ckptWidgetsBundles ??= new Map();
const factories = page.ckptWidgetsBundles;

/** A panel's code: from the page's cache, from the widget's state, or else from the kernel. */
export async function loadPanel(source: DataSource, name: string): Promise<PanelDefinition> {
  // A panel that was added after the widget was made has no entry, and is not cached.
  const digest = source.bundles[name]?.digest;
  const factory = factories.get(digest) ?? (await importBundle(source, name));
  if (digest) factories.set(digest, factory);
  const module = { exports: {} as { default: PanelDefinition } };
  factory((shared) => SHARED[shared], module);
  return module.exports.default;
}

async function importBundle(source: DataSource, name: string): Promise<Factory> {
  const code = source.bundles[name]?.code;
  const reply = code ? { value: code } : await source.request(`${name}.bundle`, {});
  if (reply.error) throw new Error(reply.error);
  const url = URL.createObjectURL(new Blob([reply.value as string], { type: "text/javascript" }));
  try {
    return (await import(url)).default;
  } finally {
    URL.revokeObjectURL(url);
  }
}
