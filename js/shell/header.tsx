import {
  ask,
  Badge,
  Button,
  counted,
  formatBytes,
  formatCount,
  formatInteger,
  Icon,
  Segmented,
  Select,
  useCall,
  useFilter,
  useShell,
  withoutHubCache,
} from "@kit";
import { useEffect, useRef, useState } from "preact/hooks";
import { ROLES, type Role } from "./picker";

interface Search {
  text: string;
  mode: string;
}

const MODES = [
  ["auto", "Auto"],
  ["text", "Text"],
  ["glob", "Glob"],
  ["regex", "Regex"],
] as const;

export function Header({ picking, onPick }: { picking?: Role; onPick(role: Role): void }) {
  const { state, source } = useShell();
  const { header, searchable } = state;
  const call = useCall();
  const backend = useFilter<string>("backend") ?? "";
  const { whole, groups, backends } = header;
  const [, folder, file] = withoutHubCache(header.name).match(/^(.*[/\\])([^/\\]+[/\\]?)$/s) ?? ["", "", header.name];
  const hasGroupMenu = searchable && groups.length > 1 && source.connection !== "saved";
  const pickBackend = (value: string) =>
    value
      ? value !== backend && call("header.pick", { column: "backend", value })
      : call("header.clear", { facets: ["backend"] });
  return (
    <div class="header">
      <div class="row wrap header-top">
        <div class="title" title={header.name}>
          <span class="title-folder muted">
            <bdi>{folder}</bdi>
          </span>
          <b class="clip">{file}</b>
        </div>
        {groups.length > 1 && !hasGroupMenu && <Badge tone="info">group: {header.group}</Badge>}
        <span class="totals muted">
          <b>{formatCount(whole.params)}</b> {whole.unit}
          {whole.masks > 0 && ` (${formatCount(whole.masks)} are masks)`} · <b>{formatInteger(whole.tensors)}</b>{" "}
          {whole.tensors === 1 ? "tensor" : "tensors"} · <b>{formatBytes(whole.nbytes)}</b>
        </span>
      </div>
      {searchable && (
        <div class="row wrap">
          <SearchBox />
          {hasGroupMenu && (
            <Select
              label="Group"
              value={header.group}
              options={groups.map(([name, tensors]) => [name, `${name} (${formatInteger(tensors)})`])}
              onChange={(group) => call("header.open_group", { group })}
            />
          )}
          {backends.length > 1 && (
            <Segmented
              label="Backend"
              value={backend}
              options={[["", "All"], ...backends.map((name) => [name, name] as const)]}
              onChange={pickBackend}
            />
          )}
          {state.choices.length > 0 && (
            <div class="choices">
              {state.choices.map(({ role, current }) => (
                <Button
                  key={role}
                  variant="quiet"
                  icon={current && role !== "source" ? "check" : undefined}
                  title={current || ROLES[role].title}
                  pressed={role === picking}
                  onClick={() => onPick(role)}
                >
                  {ROLES[role].button}…
                </Button>
              ))}
            </div>
          )}
        </div>
      )}
      {searchable && <Filters />}
    </div>
  );
}

function SearchBox() {
  const { source } = useShell();
  const settled = useFilter<Search>("search");
  const [typed, setTyped] = useState<Search>(settled ?? { text: "", mode: "auto" });
  const [error, setError] = useState<string>();
  const unsent = useRef<Search | null>(null);

  // Follows a search that was set or cleared elsewhere, but never under the user's fingers.
  useEffect(() => {
    if (unsent.current) return;
    setTyped((last) => ({ text: settled?.text ?? "", mode: settled?.mode ?? last.mode }));
    setError(undefined);
  }, [settled?.text, settled?.mode]);

  const search = async (next: Search) => {
    const isSending = unsent.current !== null;
    unsent.current = next;
    setTyped(next);
    if (isSending) return;
    for (let sent = null; unsent.current && sent !== unsent.current; ) {
      sent = unsent.current;
      setError((await ask(source, "header.search", sent)).error);
    }
    unsent.current = null;
  };

  return (
    <div class="search">
      <div class={`search-box ${error ? "invalid" : ""}`}>
        <Icon name="search" />
        <input
          type="search"
          aria-label="Search keys"
          aria-invalid={Boolean(error)}
          placeholder="Search keys: text, *.glob or /regex/"
          spellcheck={false}
          autocomplete="off"
          value={typed.text}
          onInput={(event) => search({ ...typed, text: event.currentTarget.value })}
        />
        <Select<string>
          label="Search mode"
          value={typed.mode}
          options={MODES}
          onChange={(mode) => search({ ...typed, mode })}
        />
      </div>
      {error && (
        <div class="search-error text-error small" role="alert">
          {error}
        </div>
      )}
    </div>
  );
}

/** Always a line tall, so that a click that sets a filter moves nothing under the pointer. */
function Filters() {
  const { filters, selected, whole } = useShell().state.header;
  const call = useCall();
  if (!filters.length) return <div class="filters muted">Nothing is filtered. Search, or click in any view.</div>;
  return (
    <div class="filters">
      {filters.map(({ facet, label }) => (
        <button
          type="button"
          key={facet}
          class="chip"
          title={label}
          aria-label={`Remove filter ${label}`}
          onClick={() => call("header.clear", { facets: [facet] })}
        >
          <span class="clip">{label}</span>
          <Icon name="close" />
        </button>
      ))}
      {filters.length > 1 && (
        <Button variant="quiet" onClick={() => call("header.clear", { facets: [] })}>
          Clear all
        </Button>
      )}
      <span class="selected-totals muted" role="status">
        <b>{formatInteger(selected.tensors)}</b> of {counted(whole.tensors, "tensor")} · {formatCount(selected.params)}{" "}
        · {formatBytes(selected.nbytes)}
      </span>
    </div>
  );
}
