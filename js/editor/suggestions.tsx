/** Suggested rules, to preview in the plan and to accept singly or all at once. */
import { Badge, Button, counted, Empty, Notice, Select, useJob, useQuery } from "@kit";
import { useEffect, useState } from "preact/hooks";
import type { Proposal } from "../messages/editor.generated";
import { useEditor } from "./context";

export function Suggestions({ onClose }: { onClose(): void }) {
  const { session, ask, write } = useEditor();
  const job = useJob("editor", "suggest");
  const { data } = useQuery("editor.suggested");
  // The text that the user chose in place of a guess, by the guess's own.
  const [chosen, setChosen] = useState<Record<string, string>>({});
  const [isAsking, setAsking] = useState(true);
  const suggest = async () => {
    setAsking(true);
    await ask("editor.suggest", {});
    setAsking(false);
  };
  useEffect(() => {
    suggest();
    return () => session.look({ preview: "" });
  }, []);

  const all = data?.proposals ?? [];
  const isBusy = isAsking || job.state === "running";
  const isFresh = data?.base === session.box.text;
  const lines = (positions: number[]) => positions.map((at) => chosen[all[at].text] ?? all[at].text).join("\n");
  const actions = (positions: number[], then: () => void, suffix = "") => {
    const text = lines(positions);
    const isShown = session.outlook.preview === text;
    return (
      <>
        <Button disabled={!isFresh} pressed={isShown} onClick={() => session.look({ preview: isShown ? "" : text })}>
          Preview{suffix}
        </Button>
        <Button disabled={!isFresh} onClick={() => data && write(data.base, { text, replaces: 0 }) && then()}>
          Accept{suffix}
        </Button>
      </>
    );
  };
  const choose = (suggestion: Proposal, text: string) => {
    setChosen({ ...chosen, [suggestion.text]: text });
    session.look({ preview: "" });
  };
  const guesses = all.filter(({ question }) => question).length;

  return (
    <section class="editor-drawer" aria-label="Suggestions" aria-busy={isBusy}>
      <div class="row wrap">
        <b>Suggestions</b>
        <span class="grow muted" role="status">
          {isBusy
            ? "Comparing the two sides…"
            : !isFresh
              ? job.state !== "failed" && "The rules have changed since."
              : all.length > 0 && counted(all.length, "rule") + (guesses ? `, ${guesses} to check` : "")}
        </span>
        {!isBusy && !isFresh && <Button onClick={suggest}>Suggest again</Button>}
        {all.length > 0 && actions([...all.keys()], onClose, " all")}
        <Button variant="quiet" icon="close" title="Close the suggestions" onClick={onClose} />
      </div>
      {job.state === "failed" && <Notice tone="error">{job.error}</Notice>}
      {isFresh && !all.length && <Empty>Nothing more to suggest.</Empty>}
      {all.length > 0 && (
        <ul class={`editor-suggestions ${isFresh ? "" : "outdated"}`}>
          {all.map((suggestion, at) => (
            <li key={at}>
              <Described suggestion={suggestion} text={lines([at])} choose={(text) => choose(suggestion, text)} />
              {actions([...suggestion.needs, at], suggest)}
            </li>
          ))}
        </ul>
      )}
    </section>
  );
}

function Described({ suggestion, text, choose }: { suggestion: Proposal; text: string; choose(text: string): void }) {
  const { evidence, confidence, tensors, label: reason, question: check, options, needs } = suggestion;
  const readings = options.map((other): [string, string] => [other.text, other.label]);
  return (
    <div class="grow editor-suggestion">
      <code>{text}</code>
      <div class="muted small">
        <Badge tone={check ? "warning" : "info"} title="The evidence, and the confidence">
          {evidence} · {Math.round(confidence * 100)}%
        </Badge>{" "}
        {counted(tensors, "tensor")}. {reason}
        {needs.length > 0 && ` Comes with ${counted(needs.length, "rule")} above.`}
      </div>
      {check && (
        <div class="row wrap small">
          <span class="text-warning">Check: {check}</span>
          {readings.length > 0 && (
            <Select
              label="Alternatives"
              value={text}
              options={[[suggestion.text, "as suggested"], ...readings]}
              onChange={choose}
            />
          )}
        </div>
      )}
    </div>
  );
}
