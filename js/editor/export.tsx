/** The export form, its progress and its report. */
import { counted, JobProgress, Notice, Select, useCall, useJob, useQuery } from "@kit";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { useEditor } from "./context";
import { PathForm, Replace } from "./files";
import { STATUSES } from "./statuses";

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

/** What the form is set to. The kernel hears of each change, since Copy as Python repeats it. */
export function useExportChoice() {
  const { counts } = useEditor().screen;
  const call = useCall();
  const outcome = useQuery("editor.exported").data;
  const [path, setPath] = useState("converted.safetensors");
  const [options, setOptions] = useState<Record<string, string>>({});
  const lacksKeys = useRef(false);
  lacksKeys.current ||= Boolean(outcome?.asks_about_missing);
  const applies: Record<string, boolean> = {
    missing: counts.missing > 0 || lacksKeys.current,
    unexpected: counts.unexpected > 0,
  };
  const stated = useMemo(() => {
    const chosen = Object.entries(options).filter(([name, value]) => value && (applies[name] ?? true));
    return { path, options: Object.fromEntries(chosen) };
  }, [path, options, applies.missing, applies.unexpected]);
  const isTouched = useRef(false);
  useLayoutEffect(() => {
    isTouched.current ||= path !== "converted.safetensors" || Object.keys(options).length > 0;
    if (isTouched.current) call("editor.choose_export", stated);
  }, [stated]);
  return { stated, options, applies, outcome, setPath, setOptions };
}

interface Props {
  isOpen: boolean;
  choice: ReturnType<typeof useExportChoice>;
  onClose(): void;
}

/** It stays mounted while it is closed, so that an export's progress and its end show all the same. */
export function Export({ isOpen, choice: { stated, options, applies, outcome, setPath, setOptions }, onClose }: Props) {
  const { screen, session, ask } = useEditor();
  const job = useJob("editor", "export");
  const [last, setLast] = useState<{ path: string; edition: number }>();
  const [isRead, setRead] = useState(job.state !== "running");
  // An edit clears what the user has seen. An export that ends during the typing has not been seen.
  // It goes by the keystroke, since the kernel's answer to one may come after the export's end.
  const isOvertaken = useRef(false);
  useLayoutEffect(() => {
    isOvertaken.current ||= job.state === "running";
    if (!isOvertaken.current) setRead(true);
  }, [session.box.text]);

  const { counts } = screen;
  const { path } = stated;
  const start = async (overwrite: boolean) => {
    await session.settle();
    const [{ edition }, { text }] = [session.screen, session.box];
    if ((await ask("editor.start_export", { ...stated, overwrite })) === undefined) return;
    isOvertaken.current = text !== session.box.text;
    setLast({ path, edition });
    setRead(false);
  };
  const error = job.state === "failed" ? job.error : job.state === "done" && outcome?.error;
  const report = job.state === "done" && outcome?.report;
  const ending = !isRead && (error || report) && (
    <Notice tone={error ? "error" : outcome?.needs_a_look ? "warning" : "ok"} onClose={() => setRead(true)}>
      <div class="editor-report">
        {error ? `The export failed. ${error}` : report}
        {last &&
          last.edition !== screen.edition &&
          "\nIt used the rules as they were when it started, which have changed since."}
      </div>
    </Notice>
  );
  const news = job.state === "running" ? <JobProgress job={job} label="Exporting" /> : ending;
  if (!isOpen) return <>{news}</>;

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
    ? `Line ${screen.mistakes[0].line} has an error. Fix it first.`
    : faults.length > 0 && `The plan cannot be exported yet: ${faults.join(", ")}.`;
  const doubts =
    screen.guesses.filter(({ state }) => state !== "proven").length +
    screen.notices.filter(({ level }) => level === "warning").length;
  const disabled = Boolean(obstacle) || job.state === "running";
  return (
    <PathForm title="Export weights" {...{ path, disabled, onClose }} onPath={setPath} onSubmit={() => start(false)}>
      <div class="row wrap editor-options">
        {choice("dtype", "Dtype", screen.target ? DTYPES : DTYPES.filter(([value]) => value !== "target"))}
        {choice("max_shard_size", "Shards", SHARDS)}
        {applies.missing &&
          choice("missing", counts.missing ? counted(counts.missing, "missing key") : "Missing keys", MISSING)}
        {applies.unexpected && choice("unexpected", counted(counts.unexpected, "unexpected key"), UNEXPECTED)}
      </div>
      <p class="muted small">
        The suffix picks the format, such as .safetensors or .pt. A folder also gets the config and tokenizer files.
      </p>
      {obstacle && <Notice tone="warning">{obstacle}</Notice>}
      {!obstacle && doubts > 0 && (
        <p class="text-warning">The shapes fit, but the rules still have {counted(doubts, "warning")}.</p>
      )}
      {news}
      {job.state === "cancelled" && !isRead && <Notice>Cancelled. The destination is as it was.</Notice>}
      {job.state === "done" && outcome?.exists && last?.path === path && !disabled && (
        <Replace path={outcome.exists} onReplace={() => start(true)} />
      )}
    </PathForm>
  );
}
