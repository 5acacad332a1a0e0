import {
  Badge,
  Button,
  CopyButton,
  counted,
  Facts,
  formatBytes,
  formatInteger,
  formatNumber,
  formatPercent,
  formatShape,
  Histogram,
  JobProgress,
  Pending,
  Section,
  Segmented,
  useCall,
  useJob,
  useQuery,
  useShell,
} from "@kit";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { TensorFacts } from "../messages/inspector.generated";
import { SliceMap, type Subject } from "./slice";

export function Inspector({ tensorKey: key }: { tensorKey: string }) {
  const { panels, showTensor, source } = useShell();
  const call = useCall();
  const query = useQuery("inspector.facts", { key });
  const [dequantize, setDequantize] = useState(false);
  const facts = query.data;
  const link = (other: string) => (
    <button type="button" class="mono text-info inspector-link" onClick={() => showTensor?.(other)}>
      {other}
    </button>
  );
  const listed = (facts: TensorFacts): [string, ComponentChildren][] => [
    [
      "Shape",
      <>
        <code>{formatShape(facts.shape)}</code> <span class="muted">· {counted(facts.numel, "element")}</span>
      </>,
    ],
    [
      "Dtype",
      <>
        <code>{facts.dtype}</code>{" "}
        <span class="muted">
          · {formatBytes(facts.nbytes)} · {facts.kind}
        </span>
      </>,
    ],
    [
      "Strides",
      <>
        <code>({facts.stride.join(", ")})</code>{" "}
        <span class="muted">
          · {facts.layout}
          {facts.offset > 0 && ` · offset ${formatInteger(facts.offset)}`}
        </span>
      </>,
    ],
    ["File", facts.file],
    ["Name", facts.native_name],
    ["Tied to", facts.tied_to && link(facts.tied_to)],
    ["Part of", facts.helper_of && link(facts.helper_of)],
    [
      "Packing",
      facts.quantization && facts.quantization + (facts.true_shape ? `, for ${formatShape(facts.true_shape)}` : ""),
    ],
  ];
  const isSaved = source.connection === "saved";
  return (
    <div class="inspector" role="group" aria-label="Inspector" tabIndex={0}>
      <div class="inspector-head">
        <b class="mono grow">{key}</b>
        <CopyButton text={key} title="Copy key" />
        <Button
          variant="quiet"
          icon="close"
          title="Close the inspector"
          onClick={() => call("header.clear", { facets: ["module"] })}
        />
      </div>
      {facts ? <Facts facts={listed(facts).filter(([, value]) => value)} /> : <Pending query={query} />}
      {facts?.true_shape && !isSaved && (
        <div>
          <Segmented
            label="Values"
            value={dequantize}
            options={[
              [false, "As stored"],
              [true, "Dequantized"],
            ]}
            onChange={setDequantize}
          />
        </div>
      )}
      {facts && (!facts.has_values || isSaved) && (
        <span class="muted">{isSaved ? "A saved page holds no values." : "This tensor holds no values."}</span>
      )}
      {facts?.has_values && !isSaved && (
        <div class="columns" key={dequantize}>
          <Values subject={{ key, dequantize }} />
          <SliceMap subject={{ key, dequantize }} shape={(dequantize && facts.true_shape) || facts.shape} />
        </div>
      )}
      {!isSaved &&
        Object.entries(panels).map(
          ([name, { InspectorSection }]) => InspectorSection && <InspectorSection key={name} tensorKey={key} />,
        )}
    </div>
  );
}

function Values({ subject }: { subject: Subject }) {
  const query = useQuery("inspector.histogram", { ...subject });
  const job = useJob("inspector", subject.dequantize ? "dequantized" : "stored");
  const call = useCall();
  const [log, setLog] = useState(false);
  const values = query.data;
  if (!values) {
    const isReading = values === null && job.state !== "done";
    return (
      <Section title="Values">
        {isReading ? <JobProgress job={job} label="Reading" /> : <Pending query={query} />}
        {isReading && job.state === "cancelled" && (
          <div>
            <Button icon="play" onClick={() => call("inspector.read_again")}>
              Read the values
            </Button>
          </div>
        )}
      </Section>
    );
  }
  const actions = (
    <>
      {values.nan > 0 && <Badge tone="error">{formatInteger(values.nan)} NaN</Badge>}
      {values.inf > 0 && <Badge tone="error">{formatInteger(values.inf)} Inf</Badge>}
      <Button variant="quiet" pressed={log} title="Logarithmic counts" onClick={() => setLog(!log)}>
        Log
      </Button>
    </>
  );
  const zeros = formatPercent(values.zero / (values.finite + values.nan + values.inf));
  return (
    <Section title="Values" actions={actions}>
      {values.counts.length > 0 && (
        <Histogram label="Histogram of the values" counts={values.counts} edges={values.edges} log={log} height={52} />
      )}
      <div class="inspector-figures small">
        {(["min", "max", "mean", "std"] as const).map((name) => (
          <div key={name}>
            <div class="muted">{name}</div>
            {formatNumber(values[name], 3)}
          </div>
        ))}
        <div>
          <div class="muted">zeros</div>
          {zeros}
        </div>
      </div>
    </Section>
  );
}
