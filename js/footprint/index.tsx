import {
  type Column,
  counted,
  formatBytes,
  formatCount,
  formatInteger,
  formatPercent,
  type PanelDefinition,
  Pending,
  Section,
  Segmented,
  Select,
  ShareBar,
  Stat,
  Table,
  useCall,
  useFilter,
  useQuery,
  useRows,
  useSetting,
  useShell,
} from "@kit";
import type { ModuleRow } from "../messages/footprint.generated";
import styles from "./footprint.css";
import { Quantize } from "./quantize";

const SIZES = [
  ["nbytes", "Stored"],
  ["fp32", "FP32"],
  ["fp16", "FP16"],
  ["int8", "INT8"],
  ["int4", "INT4"],
] as const;
const PRECISIONS = [["stored", "As stored"], ...SIZES.slice(1)] as const;

function Footprint() {
  const call = useCall();
  const hasValues = useShell().source.connection !== "saved";
  const picked = useFilter<string>("module");
  const [depth, setDepth] = useSetting("footprint", "depth");
  const rows = useRows("footprint.rows");
  const { deepest = 1, largest = 1 } = rows.data ?? {};
  const depths = Array.from({ length: deepest }, (_, index) => [index + 1, `Depth ${index + 1}`] as const);
  const sizes = SIZES.map(
    ([name, title]): Column<ModuleRow> => ({ title, width: 56, align: "right", cell: (row) => formatBytes(row[name]) }),
  );
  const actions = (
    <>
      <span class="muted">{counted(rows.total, "module")}</span>
      <Select
        label="Module depth"
        value={Math.min(depth ?? rows.data?.depth ?? 1, deepest)}
        options={depths}
        onChange={setDepth}
      />
    </>
  );
  return (
    <div class="stack">
      <WhatIf module={picked} />
      <Section title="Largest modules" actions={actions}>
        <Table
          label="Largest modules"
          rows={rows}
          height={240}
          isSelected={({ module }) => module === picked}
          onSelect={({ module }) => call("footprint.pick", { module })}
          columns={[
            {
              title: "Module",
              width: "3fr",
              cell: ({ module }) => (
                <span class="mono" title={module}>
                  {module}
                </span>
              ),
            },
            {
              title: "Share",
              width: "2fr",
              cell: ({ share }) => <ShareBar share={share / largest} text={formatPercent(share)} />,
            },
            { title: "Params", width: 54, align: "right", cell: ({ params }) => formatCount(params) },
            ...sizes,
          ]}
        />
      </Section>
      {hasValues && <Quantize />}
    </div>
  );
}

function WhatIf({ module }: { module?: string }) {
  const [prune, setPrune] = useSetting("footprint", "prune");
  const [precision, setPrecision] = useSetting("footprint", "precision");
  const query = useQuery("footprint.estimate");
  const after = query.data;
  const isFiltered = useShell().state.header.filters.some(({ facet }) => facet !== "module");
  const whole = isFiltered ? "the selected tensors" : "everything";
  const percent = Math.round(prune * 100);
  return (
    <Section title="What if">
      <div class="row wrap">
        <label class="row">
          <span class="muted">Prune</span>
          <input
            type="range"
            aria-label="Pruning ratio"
            min={0}
            max={99}
            value={percent}
            onInput={(event) => setPrune(event.currentTarget.valueAsNumber / 100)}
          />
          <b class="footprint-percent">{percent}%</b>
        </label>
        <span class="grow clip muted">
          of{" "}
          {module === undefined ? (
            `${whole}, or of a module that you click`
          ) : (
            <>
              {isFiltered && "the selected tensors in "}
              <code class="text-info">{module}</code>
            </>
          )}
        </span>
        <Segmented label="Precision" value={precision} options={PRECISIONS} onChange={setPrecision} />
      </div>
      {after ? (
        <div class="stats" role="status" aria-label="What is left">
          <Stat label="Parameters" detail={`${formatInteger(after.params)} of ${formatCount(after.params_before)}`}>
            {formatCount(after.params)}
          </Stat>
          <Stat label="Size" detail={`${formatBytes(after.nbytes_before)} as stored`}>
            {formatBytes(after.nbytes)}
          </Stat>
          <Stat label="Compression" detail="stored size ÷ new size">
            {Number.isFinite(after.compression) ? `${after.compression.toFixed(2)}×` : "–"}
          </Stat>
        </div>
      ) : (
        <Pending query={query} />
      )}
      <span class="muted small">
        Arithmetic on sizes: it leaves out sparse indices and quantization scales, and says nothing of speed or
        accuracy.
      </span>
    </Section>
  );
}

export default { Component: Footprint, styles } satisfies PanelDefinition;
