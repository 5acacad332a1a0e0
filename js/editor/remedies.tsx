/** Buttons that write a rule, and the question that some must ask first. */
import { Button, kindColor, Select } from "@kit";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { useEditor } from "./context";
import { Key } from "./key";
import type { Option, Remedies, Remedy } from "./types";

const PART_COLORS = ["attention", "feed-forward", "convolution", "embedding"];

/** Writes the likeliest remedy if it leaves nothing to ask, and says whether it was such a one. */
export function writeIfPlain({ remedies: [first], base }: Remedies, append: ReturnType<typeof useEditor>["append"]) {
  const isPlain = first?.options.length === 1;
  if (isPlain) append(base, first.options[0].rule, first.removes);
  return isPlain;
}

export function RemedyList({ remedies, base, onDone }: Remedies & { onDone?(): void }) {
  const { append } = useEditor();
  const writer = (remedy: Remedy) => (rule: string) => append(base, rule, remedy.removes) && onDone?.();
  const [asked, setAsked] = useState(0);
  return (
    <div class="editor-remedies">
      {remedies.map((remedy, index) =>
        !remedy.question ? (
          <Choice key={remedy.label} option={remedy.options[0]} write={writer(remedy)} />
        ) : index === asked ? (
          <Question key={remedy.options[0].rule} remedy={remedy} write={writer(remedy)} />
        ) : (
          <div key={remedy.label}>
            <Button onClick={() => setAsked(index)}>Or {remedy.label}…</Button>
          </div>
        ),
      )}
    </div>
  );
}

function Choice({
  option,
  write,
  children,
}: {
  option: Option;
  write(rule: string): void;
  children?: ComponentChildren;
}) {
  return (
    <div class="row">
      <Button onClick={() => write(option.rule)}>{option.label}</Button>
      {children}
      <span class="editor-line grow muted">
        <Key text={option.rule} />
      </span>
    </div>
  );
}

/** A sketch of the fused tensor's rows, with a colour for each part. */
function Layout({ option: { parts, groups, rule } }: { option: Option }) {
  const names = parts.split(", ");
  const repeats = groups ? Math.min(groups, 4) : rule.includes("interleave") ? 8 : 1;
  return (
    <span class="editor-layout" aria-hidden="true">
      {Array.from({ length: repeats * names.length }, (_, at) => (
        <span
          key={at}
          title={names[at % names.length]}
          style={{ background: kindColor(PART_COLORS[at % names.length]) }}
        />
      ))}
    </span>
  );
}

function Question({ remedy, write }: { remedy: Remedy; write(rule: string): void }) {
  const distinct = <T,>(values: T[]) => [...new Set(values)].filter(Boolean);
  const orders = distinct(remedy.options.map(({ parts }) => parts));
  const headCounts = distinct(remedy.options.map(({ groups }) => groups));
  const [order, setOrder] = useState(orders[0] ?? "");
  const [heads, setHeads] = useState(headCounts[0]);
  const options = remedy.options.filter(({ parts, groups }) => parts === order && (!groups || groups === heads));
  return (
    <div class="editor-question" role="group" aria-label={remedy.label}>
      <div class="row wrap">
        <span class="grow">
          <b class="editor-sentence">{remedy.label}.</b> {remedy.question}
          {remedy.removes > 0 && ` The rule replaces line ${remedy.removes}.`}
        </span>
        {orders.length > 1 && (
          <Select label="Order of the parts" value={order} options={orders.map((o) => [o, o])} onChange={setOrder} />
        )}
      </div>
      {options.map((option) => (
        <Choice key={option.label} option={option} write={write}>
          {option.parts && <Layout option={option} />}
          {option.groups > 0 && (
            <Select
              label="Heads"
              value={heads}
              options={headCounts.map((n) => [n, `${n} ${option.label.split(" ").at(-1)}s`])}
              onChange={setHeads}
            />
          )}
        </Choice>
      ))}
    </div>
  );
}
