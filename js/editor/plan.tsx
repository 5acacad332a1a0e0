/** The plan: how much of the target is filled, filters, and the rows folded by template. */
import { Badge, Button, type Column, counted, formatInteger, formatShape, Icon, type Rows, Table } from "@kit";
import { useCallback, useState } from "preact/hooks";
import type { PlanLine } from "../messages/editor.generated";
import { useEditor, useRowsOnScreen } from "./context";
import { RowDetail } from "./detail";
import { Key, StatusBadge } from "./key";
import { writeIfPlain } from "./remedies";
import type { Picking } from "./sides";
import { STATUSES, type Status } from "./statuses";

const ROW_HEIGHT = 40;
const SELF_EVIDENT: Status[] = ["unexpected", "missing"];

export function PlanView({ picking }: { picking: Picking }) {
  const { session, screen, ask, write } = useEditor();
  const [chosen, setChosen] = useState<{ key: string; source: string }>();
  const hasTarget = screen.target !== null;
  const { page } = screen;

  const want = useCallback((first: number, last: number) => session.want("plan", first, last), [session]);
  const rows: Rows<PlanLine> = {
    data: page,
    total: page.total,
    loading: false,
    want,
    at: (i) => page.rows[i - page.start],
  };
  const choose = ({ key, source }: PlanLine) => setChosen({ key, source });
  const fix = async ({ key, source, fix: kind }: PlanLine) => {
    const detail = await ask("editor.detail", { key, source });
    // Anything but what the button names is left to the details, which the same click opens.
    if (detail?.fixes.proposals[0]?.label.includes(kind)) writeIfPlain(detail.fixes, write);
  };
  const canFix = !screen.mistakes.length && !session.outlook.preview;

  const columns: Column<PlanLine>[] = [
    {
      title: "Source → new key",
      width: "4fr",
      cell: (row) => <Keys row={row} isTouched={session.touches(row.rules)} />,
    },
    {
      title: "Keys",
      width: 132,
      cell: (row) =>
        row.count > 1 && (
          <div class="editor-pair">
            <button
              type="button"
              class="editor-fold muted"
              tabIndex={-1}
              aria-expanded={row.is_open}
              aria-label={`Show the ${counted(row.count, "key")}`}
              onClick={() => session.toggle("plan", row.name)}
            >
              <Icon name="chevron" />×{formatInteger(row.count)}
            </button>
            <span class="editor-numbers clip small" title={row.numbers}>
              {row.numbers}
            </span>
          </div>
        ),
    },
    { title: hasTarget ? "Shape / target's" : "Shape", width: 140, cell: (row) => <Shapes row={row} /> },
    {
      title: "Status",
      width: "2fr",
      cell: (row) => (
        <div class="editor-pair">
          <div class="row">
            <StatusBadge row={row} />
            {row.fix && canFix && (
              <button type="button" class="editor-fix clip" tabIndex={-1} onClick={() => fix(row)}>
                Fix: {row.fix}
              </button>
            )}
          </div>
          {row.hint && !SELF_EVIDENT.includes(row.status) && (
            <span class="clip muted small" title={row.hint}>
              {row.hint}
            </span>
          )}
        </div>
      ),
    },
  ];
  const onKey = ({ key }: KeyboardEvent, row: PlanLine) => {
    const isFolding = row.count > 1 && (key === "ArrowRight" || key === "ArrowLeft");
    if (isFolding && row.is_open !== (key === "ArrowRight")) session.toggle("plan", row.name);
    return isFolding;
  };
  const table = useRowsOnScreen(
    () => (
      <Table
        label="Plan"
        columns={columns}
        rows={rows}
        rowHeight={ROW_HEIGHT}
        height={7.5 * ROW_HEIGHT}
        empty="No row passes the filters."
        isSelected={(row) => !row.is_open && row.key === chosen?.key && row.source === chosen.source}
        onSelect={choose}
        onKey={onKey}
      />
    ),
    chosen,
  );
  return (
    <div class="editor-plan">
      {hasTarget && <Coverage />}
      <Filters />
      {table}
      {chosen && <RowDetail chosen={chosen} picking={picking} onClose={() => setChosen(undefined)} />}
    </div>
  );
}

function Keys({ row, isTouched }: { row: PlanLine; isTouched: boolean }) {
  const [source] = row.sources;
  const isUnchanged = row.source_count === 1 && source === row.label;
  return (
    <div class={`editor-pair ${isTouched ? "touched" : ""} ${row.is_member ? "member" : ""}`}>
      {!isUnchanged && (
        <div class="editor-line muted" title={row.sources.join("\n")}>
          {source === undefined ? <span class="small">no source</span> : <Key text={source} />}
          {row.source_count > 1 && <span class="small">+{formatInteger(row.source_count - 1)}</span>}
        </div>
      )}
      <div class="editor-line">
        {!isUnchanged && <span class="muted">→</span>}
        <Key text={row.label} />
      </div>
    </div>
  );
}

function Shapes({ row }: { row: PlanLine }) {
  const showsDtype = row.status === "dtype_mismatch";
  const line = (shape: number[] | null, dtype: string | null, tone: string) => {
    const text = shape ? `${formatShape(shape)}${showsDtype ? ` ${dtype}` : ""}` : "–";
    return (
      <span class={`clip mono ${tone}`} title={shape ? `${formatShape(shape)} ${dtype}` : undefined}>
        {text}
      </span>
    );
  };
  const tone = row.status === "shape_mismatch" ? "text-error" : "";
  return (
    <div class="editor-pair">
      {line(row.shape, row.dtype, row.target_shape ? tone || "muted" : "")}
      {row.target_shape && line(row.target_shape, row.target_dtype, tone)}
    </div>
  );
}

function Coverage() {
  const { session, screen } = useEditor();
  const { coverage, counts } = screen;
  const [filled, total] = coverage;
  const share = (count: number) => ({ width: `${(100 * count) / (total || 1)}%` });
  const proven = Math.min(screen.proof.proven, filled);
  const text = `${formatInteger(filled)} of ${counted(total, "target key")} filled`;
  return (
    <div class="row">
      <div
        class="editor-coverage grow"
        role="meter"
        aria-label="Coverage"
        aria-valuenow={filled}
        aria-valuemin={0}
        aria-valuemax={total}
        aria-valuetext={text}
      >
        <span class="proven" style={share(proven)} />
        <span class="filled" style={share(filled - proven)} />
        <span class="faulty" style={share(total - filled - counts.missing)} />
      </div>
      {screen.mistakes.length > 0 && <Badge tone="warning">last good plan</Badge>}
      {session.outlook.preview && <Badge tone="info">preview</Badge>}
      <b>{text}</b>
      {proven > 0 && <b class="text-ok">{formatInteger(proven)} proven</b>}
    </div>
  );
}

function Filters() {
  const { session, screen } = useEditor();
  const { status, search, line } = session.outlook.wanted;
  const shown = (Object.keys(STATUSES) as Status[]).filter((each) => screen.counts[each] || each === status);
  return (
    <div class="row wrap">
      <div class="row wrap grow editor-statuses" role="group" aria-label="Filter by status">
        {shown.map((each) => (
          <button
            type="button"
            key={each}
            class={`editor-status tone-${STATUSES[each].tone}`}
            aria-pressed={each === status}
            onClick={() => session.filter({ status: each === status ? "" : each })}
          >
            <b>{formatInteger(screen.counts[each])}</b> {each === "ok" && screen.target ? "fit" : STATUSES[each].text}
          </button>
        ))}
        {screen.pending > 0 && (
          <span class="muted small">Running the hook on {counted(screen.pending, "tensor")}…</span>
        )}
      </div>
      <Button
        pressed={line > 0}
        title="Show only the keys that the cursor's line touches"
        onClick={() => session.filter({ line: line ? 0 : session.box.line })}
      >
        Only line {session.box.line}
      </Button>
      <input
        type="search"
        class="editor-search"
        aria-label="Filter the plan"
        placeholder="Filter keys"
        spellcheck={false}
        value={search}
        onInput={(event) => session.filter({ search: event.currentTarget.value })}
      />
    </div>
  );
}
