import { Select, useSetting } from "@kit";
import type { Scanned } from "../messages/lora.generated";
import { useIsLive } from "./live";

type SwitchName = "order" | "orientation" | "shared";

const SWITCHES: Record<SwitchName, { label: string; options: Record<string, string> }> = {
  order: {
    label: "Column order",
    options: { peft: "PEFT, j % E", blocks: "blocks, j // r", interleaved: "interleaved" },
  },
  orientation: { label: "Orientation", options: { standard: "standard", transposed: "transposed" } },
  shared: { label: "Shared factor", options: { none: "none", A: "A", B: "B" } },
};

/** The layout that was assumed, and the switches that change it. */
export function Reading({ overview }: { overview: Scanned }) {
  const { text, choices } = overview.layout;
  if (!useIsLive()) return text ? <span class="muted small">{text}.</span> : null;
  if (!Object.keys(choices).length && !overview.asks_scale) return null;
  return (
    <div class="lora-reading small">
      {text && <span class="muted">{text}.</span>}
      <div class="row wrap">
        {(Object.keys(SWITCHES) as SwitchName[]).map(
          (name) => name in choices && <Switch key={name} name={name} used={choices[name]} />,
        )}
        {"experts" in choices && <NumberSetting name="experts" label="Experts" hint={choices.experts || "unknown"} />}
        {overview.asks_scale && <NumberSetting name="scale" label="Scale" hint="alpha / rank" />}
      </div>
    </div>
  );
}

function Switch({ name, used }: { name: SwitchName; used: string }) {
  const [value, set] = useSetting("lora", name);
  const { label, options } = SWITCHES[name];
  const auto = ["auto", value === "auto" ? `auto: ${options[used]}` : "auto"] as const;
  return (
    <span class="lora-key">
      {label}
      <Select
        label={label}
        value={value}
        options={[auto, ...Object.entries(options)]}
        onChange={(choice) => set(choice as typeof value)}
      />
    </span>
  );
}

function NumberSetting({ name, label, hint }: { name: "experts" | "scale"; label: string; hint: string }) {
  const [value, set] = useSetting("lora", name);
  return (
    <label class="lora-key">
      {label}
      <input
        key={value}
        type="number"
        step={name === "scale" ? "any" : 1}
        min={name === "scale" ? undefined : 1}
        placeholder={hint}
        defaultValue={String(value ?? "")}
        onChange={({ currentTarget: input }) => input.reportValidity() && set(input.value ? input.valueAsNumber : null)}
      />
    </label>
  );
}
