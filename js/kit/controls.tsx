import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { Job } from "./data";
import { formatPercent } from "./format";
import type { Tone } from "./source";

type Children = { children?: ComponentChildren };

const ICONS = {
  chevron: "M6 4l4 4-4 4",
  close: "M4 4l8 8M12 4l-8 8",
  check: "M3 8.5l3.5 3.5L13 4.5",
  copy: "M5.5 5.5h8v8h-8zM10.5 3v-.5h-8v8H3",
  search: "M7 2.5a4.5 4.5 0 100 9 4.5 4.5 0 000-9zM10.5 10.5L14 14",
  alert: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  info: "M8 2a6 6 0 100 12A6 6 0 008 2zM8 7.5V11M8 5v.1",
  up: "M8 13V3M4 7l4-4 4 4",
  folder: "M2 3.5h4l1.5 2H14v7H2z",
  file: "M4 2h5l3 3v9H4zM9 2v3h3",
  play: "M5 3l8 5-8 5z",
  download: "M8 2v8M4.5 7L8 10.5 11.5 7M3 13.5h10",
};

export function Icon({ name }: { name: keyof typeof ICONS }) {
  return (
    <svg class={`icon icon-${name}`} viewBox="0 0 16 16" aria-hidden="true">
      <path d={ICONS[name]} />
    </svg>
  );
}

interface ButtonProps extends Children {
  onClick(event: MouseEvent): void;
  variant?: "primary" | "quiet";
  icon?: keyof typeof ICONS;
  /** The tooltip, and the name of a button that has only an icon. */
  title?: string;
  disabled?: boolean;
  pressed?: boolean;
}

export function Button({ variant, icon, title, pressed, children, ...rest }: ButtonProps) {
  const label = children ? undefined : title;
  return (
    <button
      type="button"
      class={`button ${variant ?? ""}`}
      title={title}
      aria-label={label}
      aria-pressed={pressed}
      {...rest}
    >
      {icon && <Icon name={icon} />}
      {children}
    </button>
  );
}

export async function copyText(text: string): Promise<void> {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A notebook served over plain HTTP has no clipboard API.
    const fill = (event: ClipboardEvent) => {
      event.clipboardData?.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
    document.removeEventListener("copy", fill);
  }
}

export function CopyButton({ text, title, children }: { text: string; title: string } & Children) {
  const [isCopied, setCopied] = useState(false);
  const copy = async (event: Event) => {
    event.stopPropagation();
    await copyText(text);
    setCopied(true);
    setTimeout(() => setCopied(false), 1200);
  };
  return (
    <Button variant="quiet" icon={isCopied ? "check" : "copy"} title={title} onClick={copy}>
      {children}
    </Button>
  );
}

interface ChoiceProps<T> {
  /** The accessible name; it is not drawn. */
  label: string;
  value: T;
  options: readonly (readonly [value: T, text: string])[];
  onChange(value: T): void;
}

/** A choice among a few. */
export function Segmented<T>({ label, value, options, onChange }: ChoiceProps<T>) {
  return (
    <div class="segmented" role="group" aria-label={label}>
      {options.map(([option, text]) => (
        <button type="button" key={text} aria-pressed={option === value} onClick={() => onChange(option)}>
          {text}
        </button>
      ))}
    </div>
  );
}

/** A choice among many. */
export function Select<T>({ label, value, options, onChange }: ChoiceProps<T>) {
  const chosen = options.findIndex(([option]) => option === value);
  return (
    <select
      aria-label={label}
      title={label}
      value={chosen}
      onChange={(event) => onChange(options[event.currentTarget.selectedIndex][0])}
    >
      {options.map(([, text], index) => (
        <option key={index} value={index}>
          {text}
        </option>
      ))}
    </select>
  );
}

export function Badge({ tone = "neutral", title, children }: { tone?: Tone; title?: string } & Children) {
  return (
    <span class={`badge tone-${tone}`} title={title}>
      {children}
    </span>
  );
}

export function Notice({ tone = "info", onClose, children }: { tone?: Tone; onClose?(): void } & Children) {
  return (
    <div class={`notice tone-${tone}`} role={tone === "error" ? "alert" : "status"}>
      <Icon name={tone === "ok" ? "check" : tone === "error" || tone === "warning" ? "alert" : "info"} />
      <div class="grow">{children}</div>
      {onClose && <Button variant="quiet" icon="close" title="Dismiss" onClick={onClose} />}
    </div>
  );
}

export const Empty = ({ children }: Children) => <div class="empty">{children}</div>;

/** What to show in place of a query that has no data: its error, or that it is on its way. */
export function Pending({ query }: { query: { error?: string } }) {
  return query.error ? <Notice tone="error">{query.error}</Notice> : <div class="empty loading">Loading…</div>;
}

export function Section({ title, actions, children }: { title: string; actions?: ComponentChildren } & Children) {
  return (
    <div class="section">
      <div class="section-head">
        <span class="section-title">{title}</span>
        {actions}
      </div>
      {children}
    </div>
  );
}

/** A large figure over its name. Put a few in a `<div class="stats">`. */
export function Stat({ label, detail, tone, children }: { label: string; detail?: string; tone?: Tone } & Children) {
  return (
    <div class="stat">
      <div class="muted">{label}</div>
      <div class={`stat-value ${tone ? `text-${tone}` : ""}`}>{children}</div>
      {detail && <div class="muted small">{detail}</div>}
    </div>
  );
}

/** Names and values in two columns. */
export function Facts({ facts }: { facts: [name: string, value: ComponentChildren][] }) {
  return (
    <dl class="facts">
      {facts.map(([name, value]) => (
        <div key={name}>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

/** A share from 0 to 1, with its percentage unless other text is given. */
export function ShareBar({ share, color, text }: { share: number; color?: string; text?: string }) {
  return (
    <span class="share">
      <span class="track">
        {share > 0 && <span style={{ width: `${Math.min(share, 1) * 100}%`, background: color }} />}
      </span>
      {text !== "" && <span class="share-text">{text ?? formatPercent(share)}</span>}
    </span>
  );
}

/** A running job's progress and Cancel button, or a failed one's error. */
export function JobProgress({ job, label }: { job: Job; label: string }) {
  if (job.state === "failed") return <Notice tone="error">{job.error}</Notice>;
  if (job.state !== "running") return null;
  const share = job.total ? job.done / job.total : 0;
  return (
    <div class="row">
      <span class="muted">{label}</span>
      <span class="grow" role="progressbar" aria-label={label} aria-valuenow={Math.round(share * 100)}>
        <ShareBar share={share} />
      </span>
      <Button onClick={job.cancel}>Cancel</Button>
    </div>
  );
}
