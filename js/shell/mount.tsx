import type { DataSource, PanelDefinition } from "@kit";
import { render } from "preact";
import charts from "../kit/charts.css";
import controls from "../kit/controls.css";
import table from "../kit/table.css";
import theme from "../kit/theme.css";
import { App } from "./app";
import { loadPanel } from "./panels";
import { readNumbersAsPixels } from "./pixels";
import shell from "./shell.css";

readNumbersAsPixels();

/** Draws the views of a data source in a shadow root inside `parent`. The result removes them. */
export async function mount(parent: HTMLElement, source: DataSource): Promise<() => void> {
  const host = parent.appendChild(document.createElement("div"));
  host.className = "ckpt-widgets";
  // Without this, `D D` typed on the tree deletes the cell. It must sit outside the shadow root.
  host.dataset.lmSuppressShortcuts = "true";
  parent.style.minWidth = "0";
  parent.style.flexGrow = "1";
  for (const type of ["keydown", "keypress", "keyup"] as const) {
    host.addEventListener(type, (event) => event.stopPropagation());
  }

  const sent = Object.keys(source.bundles).filter((name) => source.bundles[name].code);
  const panels: Record<string, PanelDefinition> = {};
  // One that fails is tried again, and its error shown, when its tab opens.
  await Promise.allSettled(sent.map(async (name) => Object.assign(panels, { [name]: await loadPanel(source, name) })));

  const root = host.attachShadow({ mode: "open" });
  const styles = theme + controls + table + charts + shell;
  render(<App source={source} root={root} styles={styles} sentPanels={panels} />, root);
  return () => {
    render(null, root);
    host.remove();
  };
}
