/** Buttons that write a rule, and the question that some must ask first. */
import { Button, kindColor, Select } from "@kit";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { Proposal, Proposals } from "../messages/editor.generated";
import { useEditor } from "./context";
import { Key } from "./key";

const PART_COLORS = ["attention", "feed-forward", "convolution", "embedding"];

/** Writes the likeliest proposal if it leaves nothing to ask, and says whether it was such a one. */
export function writeIfPlain({ proposals: [first], base }: Proposals, write: ReturnType<typeof useEditor>["write"]) {
  if (first?.text) write(base, first);
  return Boolean(first?.text);
}

export function RemedyList({ proposals, base, onDone }: Proposals & { onDone?(): void }) {
  const editor = useEditor();
  const write = (option: Proposal) => editor.write(base, option) && onDone?.();
  const [asked, setAsked] = useState(0);
  return (
    <div class="editor-remedies">
      {proposals.map((proposal, index) =>
        proposal.text ? (
          <Choice key={proposal.text} option={proposal} write={write} />
        ) : index === asked ? (
          <Question key={proposal.options[0].text} remedy={proposal} write={write} />
        ) : (
          <div key={proposal.label}>
            <Button onClick={() => setAsked(index)}>Or {proposal.label}…</Button>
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
  option: Proposal;
  write(option: Proposal): void;
  children?: ComponentChildren;
}) {
  return (
    <div class="row">
      <Button onClick={() => write(option)}>{option.label}</Button>
      {children}
      <span class="editor-line grow muted">
        <Key text={option.text} />
      </span>
    </div>
  );
}

/** A sketch of the fused tensor's rows, with a colour for each part. */
function Layout({ option: { parts, groups, text } }: { option: Proposal }) {
  const names = parts.split(", ");
  const repeats = groups ? Math.min(groups, 4) : text.includes("interleave") ? 8 : 1;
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

function Question({ remedy, write }: { remedy: Proposal; write(option: Proposal): void }) {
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
          {options[0]?.replaces > 0 && ` The rule replaces line ${options[0].replaces}.`}
        </span>
        {orders.length > 1 && (
          <Select label="Order of the parts" value={order} options={orders.map((o) => [o, o])} onChange={setOrder} />
        )}
      </div>
      {options.map((option) => (
        <Choice key={option.text} option={option} write={write}>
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
