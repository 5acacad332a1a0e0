/** Whether the models were seen to agree, the buttons that run them, and where they part if they do not. */
import {
  Badge,
  Button,
  type Column,
  formatNumber,
  JobProgress,
  Notice,
  ShareBar,
  Table,
  type Tone,
  useJob,
  useRows,
} from "@kit";
import { useMemo, useState } from "preact/hooks";
import type { LayerRow, Proof } from "../messages/editor.generated";
import { useEditor } from "./context";
import { Key } from "./key";
import { LineLink } from "./notices";

const FAULTS = ["error", "collision", "shape_mismatch", "missing"];
const DECADES = 8; // the bar spans errors from 1e-8 to 1

function verdictOf({ state, notes: [verdict], can_run }: Proof, fits: boolean): [Tone, string] {
  const unproven = fits ? "Shapes fit; not proven." : "The shapes do not fit yet.";
  if (state === "proven") return ["ok", `Proven. ${verdict}`];
  if (state === "failed") return ["error", `Not proven. ${verdict}`];
  if (state === "stale") return ["warning", `${unproven} The last run is stale: it was of other rules.`];
  if (state === "outdated") return ["warning", `${unproven} The last run is stale: a model has changed since.`];
  if (state === "offered") return ["warning", `Port wrote other rules than these, and says of them: ${verdict}`];
  if (!can_run) return ["info", `${unproven} A proof needs two live models and example inputs.`];
  return ["info", `${unproven} Port finds the rules by running both models, and Verify checks these.`];
}

export function ProofView() {
  const { session, screen, ask, rewrite } = useEditor();
  const job = useJob("editor", "proof");
  const [verb, setVerb] = useState("Running both models");
  const [startedAt, setStartedAt] = useState(-1);
  const { proof, counts, mistakes } = screen;
  const fits = !mistakes.length && FAULTS.every((status) => !counts[status]);
  // Always a line where it can run, so that nothing moves while the user types.
  if (!proof.can_run && proof.state === "none" && !fits) return null;

  const [tone, text] = verdictOf(proof, fits);
  const isBusy = job.state === "running";
  const run = async (name: "editor.port" | "editor.verify", label: string) => {
    setVerb(label);
    await ask(name, {});
    setStartedAt(session.screen.edition);
  };
  const isNews = job.state === "failed" && startedAt === screen.edition;
  return (
    <section class="editor-proof" aria-label="Proof">
      <Notice tone={tone}>
        <div class="row">
          <div class="grow">
            {text}
            {proof.notes.slice(1).map((note) => (
              <div key={note} class="editor-report small">
                {note}
              </div>
            ))}
          </div>
          {proof.offer && <Button onClick={() => rewrite(session.planned, proof.offer)}>Use its rules</Button>}
          {proof.can_run && (
            <>
              <Button disabled={isBusy || mistakes.length > 0} onClick={() => run("editor.port", "Porting")}>
                Port
              </Button>
              <Button disabled={isBusy || !fits} onClick={() => run("editor.verify", "Verifying")}>
                Verify
              </Button>
            </>
          )}
        </div>
      </Notice>
      {(isBusy || isNews) && <JobProgress job={job} label={verb} />}
      {proof.state === "failed" && <Layers first={proof.first_divergence} />}
    </section>
  );
}

const LAYER_TONES: Record<string, Tone> = { agrees: "neutral", diverges: "error", differs: "warning" };

const LAYER_COLUMNS: Column<LayerRow>[] = [
  { title: "Layer, in call order", width: "3fr", cell: ({ layer }) => <Key text={layer} /> },
  { title: "Status", width: 104, cell: ({ status }) => <Badge tone={LAYER_TONES[status]}>{status}</Badge> },
  {
    title: "Relative error",
    width: 150,
    cell: ({ error, status }) =>
      !Number.isNaN(error) && (
        <ShareBar
          share={Math.max(0.02, 1 + Math.log10(error) / DECADES)}
          color={status === "agrees" ? undefined : "var(--error)"}
          text={formatNumber(error, 2)}
        />
      ),
  },
  {
    title: "Rules",
    width: "2fr",
    cell: ({ rules }) => (
      <span class="row">
        {rules.length ? rules.map((line) => <LineLink key={line} line={line} />) : <span class="muted">none</span>}
      </span>
    ),
  },
];

/** It opens on the first layer that diverges. */
function Layers({ first }: { first: number }) {
  const rows = useRows("editor.layers");
  const moveTo = useMemo(() => ({ index: first }), [first, rows.total]);
  if (!rows.total) return null;
  return <Table label="Error by layer" columns={LAYER_COLUMNS} rows={rows} height={144} moveTo={moveTo} />;
}
