import {
  Button,
  CopyButton,
  counted,
  digitsToTell,
  Facts,
  formatBytes,
  formatInteger,
  formatNumber,
  formatPercent,
  formatShape,
  formatValue,
  Histogram,
  JobProgress,
  Notice,
  Pending,
  type Query,
  Section,
  Segmented,
  useCall,
  useJob,
  useQuery,
  useShell,
} from "@kit";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { Distribution, TensorFacts } from "../messages/inspector.generated";
import { SliceMap, type Subject, type Wanted } from "./slice";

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
    ["Parameter", facts.parameter && <code>{facts.parameter}</code>],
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
        <b class="mono grow">{key.split(/(?<=\.)/).flatMap((part, at) => [part, <wbr key={at} />])}</b>
        <CopyButton text={key} title="Copy key" />
        <Button
          variant="quiet"
          icon="close"
          title="Close the inspector"
          onClick={() => call("tree.inspect", { key: null })}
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
        <Contents
          key={dequantize}
          subject={{ key, dequantize }}
          shape={(dequantize && facts.true_shape) || facts.shape}
        />
      )}
      {!isSaved &&
        Object.entries(panels).map(
          ([name, { InspectorSection }]) => InspectorSection && <InspectorSection key={name} tensorKey={key} />,
        )}
    </div>
  );
}

function Contents({ subject, shape }: { subject: Subject; shape: number[] }) {
  const query = useQuery("inspector.histogram", subject);
  const [wanted, setWanted] = useState<Wanted>({});
  const { bad = "", stops = [] } = query.data ?? {};
  const at = wanted.zoom ? stops.findIndex((stop) => stop.join() === wanted.index?.join()) : -1;
  const jump = () => setWanted({ axes: wanted.axes, index: stops[(at + 1) % stops.length], zoom: true });
  return (
    <>
      {bad && (
        <Notice tone="error">
          <div class="row">
            <span class="grow">{bad}</span>
            <Button onClick={jump}>{stops.length === 1 ? "Go to it" : at < 0 ? "Go to the first" : "Next"}</Button>
          </div>
        </Notice>
      )}
      <div class="columns">
        <SliceMap {...{ subject, shape, wanted, setWanted }} />
        <Values subject={subject} query={query} />
      </div>
    </>
  );
}

function Values({ subject, query }: { subject: Subject; query: Query<Distribution | null> }) {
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
    <Button variant="quiet" pressed={log} title="Logarithmic counts" onClick={() => setLog(!log)}>
      Log
    </Button>
  );
  const digits = digitsToTell(values.min, values.max);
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
            <span title={formatValue(values[name])}>{formatNumber(values[name], name === "std" ? 3 : digits)}</span>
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
