import { ask, Button, formatBytes, Icon, Notice, Table, useJob, useRows, useShell } from "@kit";
import { useEffect, useState } from "preact/hooks";
import type { Choice } from "../messages/header.generated";

export type Role = Choice["role"];

export const ROLES: Record<Role, { button: string; title: string; tab: string }> = {
  source: { button: "Open", title: "Open a checkpoint", tab: "overview" },
  target: { button: "Target", title: "Pick the target to map the keys onto", tab: "editor" },
  compare: { button: "Compare", title: "Pick a checkpoint to compare with", tab: "diff" },
  base: { button: "Base", title: "Pick the adapter's base", tab: "lora" },
};

/** Chooses among the kernel's files and the notebook's models. Without `onClose`, it cannot be dismissed. */
export function Picker({ choice, onClose }: { choice: Choice; onClose?(): void }) {
  const { source, openTab } = useShell();
  const rows = useRows("picker.listing");
  const job = useJob("picker", "open");
  const [typed, setTyped] = useState("");
  const [error, setError] = useState<string>();
  const [isOpening, setOpening] = useState(false);
  const { role } = choice;

  const browse = async (path: string) => {
    setOpening(false);
    setError((await ask(source, "picker.browse", { path })).error);
  };
  const start = async (request: Promise<{ error?: string }>) => {
    setOpening(false);
    const { error } = await request;
    setError(error);
    setOpening(!error);
  };
  const open = (path: string) => start(ask(source, "picker.open", { role, path }));
  // Files and variables may have come since the last list.
  useEffect(() => void browse("."), []);
  useEffect(() => {
    if (!isOpening || job.state !== "done") return;
    openTab(ROLES[role].tab);
    onClose?.();
  }, [isOpening, job.state]);

  const { folder = "", parent = null, is_confined = false, models = [] } = rows.data ?? {};
  const failure = error ?? (isOpening && job.state === "failed" ? job.error : undefined);
  return (
    <div class="picker stack" role="group" aria-label="Picker">
      <div class="row">
        <b>{ROLES[role].title}</b>
        <span class="grow clip muted">{choice.current && `in place of ${choice.current}`}</span>
        {onClose && <Button variant="quiet" icon="close" title="Close the picker" onClick={onClose} />}
      </div>
      <div class="row">
        <input
          class="grow mono"
          aria-label="Path, URL or Hub name"
          placeholder={
            is_confined ? "A path in this folder" : "A path, a URL, or a Hub name such as openai-community/gpt2"
          }
          spellcheck={false}
          value={typed}
          onInput={(event) => setTyped(event.currentTarget.value)}
          onKeyDown={(event) => event.key === "Enter" && open(typed)}
        />
        <Button variant="primary" disabled={!typed.trim()} onClick={() => open(typed)}>
          Open
        </Button>
        <Button title="List the folder that is typed" disabled={!typed.trim()} onClick={() => browse(typed)}>
          Browse
        </Button>
      </div>
      {failure && <Notice tone="error">{failure}</Notice>}
      {isOpening && job.state === "running" && (
        <div class="row" role="status">
          <span class="muted grow">Opening…</span>
          <Button
            onClick={() => {
              job.cancel();
              setOpening(false);
            }}
          >
            Cancel
          </Button>
        </div>
      )}
      {models.length > 0 && (
        <div class="row wrap" role="group" aria-label="In the notebook">
          <span class="muted">In the notebook</span>
          {models.map(([name, kind]) => (
            <Button key={name} onClick={() => start(ask(source, "picker.open_model", { role, name }))}>
              <span class="mono">{name}</span> <span class="muted">{kind}</span>
            </Button>
          ))}
        </div>
      )}
      <div class="section">
        <div class="row">
          <Button icon="up" title="Up one folder" disabled={parent === null} onClick={() => browse(parent ?? ".")} />
          <span class="grow mono clip" title={folder}>
            {folder}
          </span>
          <Button variant="quiet" onClick={() => browse(".")}>
            Refresh
          </Button>
          <Button disabled={!folder} onClick={() => open(folder)}>
            Open this folder
          </Button>
        </div>
        <Table
          key={folder}
          label="Files and folders"
          rows={rows}
          height={240}
          empty="No folder or checkpoint file is here."
          onSelect={({ path, is_folder }) => (is_folder ? browse(path) : open(path))}
          columns={[
            {
              title: "Name",
              cell: ({ name, is_folder }) => (
                <div class="row">
                  <Icon name={is_folder ? "folder" : "file"} />
                  <span class="mono clip">{name}</span>
                </div>
              ),
            },
            { title: "Size", width: 72, align: "right", cell: ({ nbytes }) => nbytes !== null && formatBytes(nbytes) },
          ]}
        />
      </div>
    </div>
  );
}
