import { useSetting, useShell } from "@kit";
import { useState } from "preact/hooks";

/** Whether there is a kernel to ask. A saved page holds the pictures, but no values. */
export const useIsLive = () => useShell().source.connection !== "saved";

/** A setting that only picks among the pictures at hand, so it works on a saved page too. */
export function useViewSetting(name: "metric" | "matrix"): [string, (value: string) => void] {
  const [value, set] = useSetting("lora", name);
  const local = useState<string>(value);
  return useIsLive() ? [value, (choice) => set(choice as typeof value)] : local;
}
