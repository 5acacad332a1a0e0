import type { ComponentChildren, RefObject } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";

/** The width of the element that gets the ref; 0 until it is laid out. */
export function useWidth<T extends HTMLElement = HTMLDivElement>(): [RefObject<T | null>, number] {
  const ref = useRef<T>(null);
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const element = ref.current;
    if (!element) return;
    setWidth(element.clientWidth);
    // A hidden tab measures 0, and keeps its last width.
    const observer = new ResizeObserver(() => setWidth((last) => element.clientWidth || last));
    observer.observe(element);
    return () => observer.disconnect();
  }, []);
  return [ref, width];
}

/** A theme token's value, such as that of "--accent", for a canvas. Repaint when the shell's theme changes. */
export function token(element: Element, name: string): string {
  return getComputedStyle(element).getPropertyValue(name).trim();
}

interface TooltipProps {
  /** The point that it speaks of, and the width of the positioned parent that holds both. */
  x: number;
  y: number;
  width: number;
  children: ComponentChildren;
}

export function Tooltip({ x, y, width, children }: TooltipProps) {
  const left = Math.min(Math.max(x, 0), width);
  return (
    <div
      class="tooltip"
      role="status"
      style={{ left, top: y - 8, transform: `translate(${(-100 * left) / width}%, -100%)` }}
    >
      {children}
    </div>
  );
}
