import { options } from "preact";

const LENGTH = /^(left|right|top|bottom|gap)$|width$|height$|^(margin|padding)/i;

/** Makes a number in a `style` mean pixels. Preact passes it on bare, and the browser then drops it without a word. */
export function readNumbersAsPixels(): void {
  options.vnode = ({ type, props }) => {
    const { style } = props as { style?: Record<string, unknown> };
    if (typeof type !== "string" || typeof style !== "object") return;
    for (const name in style) {
      if (typeof style[name] === "number" && LENGTH.test(name)) style[name] = `${style[name]}px`;
    }
  };
}
