/** The export form, its progress and its report. */
import { counted, JobProgress, Notice, Select, useJob, useQuery } from "@kit";
import { useState } from "preact/hooks";
import { useEditor } from "./context";
import { PathForm, Replace } from "./files";
import { guessesIn } from "./notices";
import { STATUSES } from "./types";

type Choices = readonly (readonly [string, string])[];

const same = (...values: string[]): Choices => values.map((value) => [value, value]);
const DTYPES: Choices = [["", "as planned"], ["target", "the target's"], ...same("float32", "bfloat16", "float16")];
const SHARDS: Choices = [["", "one file"], ...same("500MB", "2GB", "5GB", "10GB", "50GB")];
const MISSING: Choices = [
  ["", "refuse"],
  ["skip", "leave them out"],
  ["target", "use the target's values"],
];
const UNEXPECTED: Choices = [
  ["", "refuse"],
  ["drop", "drop them"],
  ["keep", "keep them"],
];

/** It stays mounted while it is closed, so that the choices and a running export outlast the drawer. */
export function Export({ isOpen, hasTarget, onClose }: { isOpen: boolean; hasTarget: boolean; onClose(): void }) {
  const { screen, session, ask } = useEditor();
  const job = useJob("editor", "export");
  const outcome = useQuery<{ exists?: string; report?: string } | null>("editor.exported", isOpen ? {} : null).data;
  const [path, setPath] = useState("converted.safetensors");
  const [options, setOptions] = useState<Record<string, string>>({});
  const [last, setLast] = useState<{ path: string; rules: string }>();
  const progress = <JobProgress job={job} label="Exporting" />;
  if (!isOpen) return job.state === "running" ? progress : null;

  const { counts } = screen;
  const start = (overwrite: boolean) => {
    setLast({ path, rules: session.box.text });
    const stated = Object.entries(options).filter(
      ([name, value]) => value && (counts as Record<string, number>)[name] !== 0,
    );
    ask("start_export", { path, options: { ...Object.fromEntries(stated), overwrite } });
  };
  const choice = (name: string, label: string, choices: Choices) => (
    // biome-ignore lint/a11y/noLabelWithoutControl: Select is one
    <label class="row">
      <span class="muted">{label}</span>
      <Select
        label={label}
        value={options[name] ?? ""}
        options={choices}
        onChange={(value) => setOptions({ ...options, [name]: value })}
      />
    </label>
  );
  const faults = (["error", "collision", "shape_mismatch", "unexpected", "missing"] as const)
    .filter((status) => counts[status] && !options[status])
    .map((status) => `${counts[status].toLocaleString("en-US")} ${STATUSES[status].text}`);
  const obstacle = screen.mistakes.length
    ? `Line ${screen.mistakes[0].line} has an error. Mend it first.`
    : faults.length > 0 && `The plan cannot be exported yet: ${faults.join(", ")}.`;
  const doubts = guessesIn(session.planned).length + screen.notices.filter(({ level }) => level === "warning").length;
  const isOfTheseRules = !last || last.rules === session.box.text;
  const disabled = Boolean(obstacle) || job.state === "running";
  return (
    <PathForm title="Export weights" {...{ path, disabled, onClose }} onPath={setPath} onSubmit={() => start(false)}>
      <div class="row wrap editor-options">
        {choice("dtype", "Dtype", hasTarget ? DTYPES : DTYPES.filter(([value]) => value !== "target"))}
        {choice("max_shard_size", "Shards", SHARDS)}
        {counts.missing > 0 && choice("missing", counted(counts.missing, "missing key"), MISSING)}
        {counts.unexpected > 0 && choice("unexpected", counted(counts.unexpected, "unexpected key"), UNEXPECTED)}
      </div>
      <p class="muted small">
        The suffix picks the format, such as .safetensors or .pt. A folder also gets the config and tokenizer files.
      </p>
      {obstacle && <Notice tone="warning">{obstacle}</Notice>}
      {!obstacle && doubts > 0 && (
        <p class="text-warning">The shapes fit, but the rules still have {counted(doubts, "warning")}.</p>
      )}
      {(job.state === "running" || isOfTheseRules) && progress}
      {job.state === "cancelled" && <Notice>Cancelled. The destination is as it was.</Notice>}
      {job.state === "done" && outcome?.exists && last?.path === path && !disabled && (
        <Replace path={outcome.exists} onReplace={() => start(true)} />
      )}
      {job.state === "done" && outcome?.report && isOfTheseRules && <Notice tone="ok">{outcome.report}</Notice>}
    </PathForm>
  );
}
