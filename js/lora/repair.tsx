import { Button, counted, Section, Segmented, Select, useCall, useJob } from "@kit";
import { useRef, useState } from "preact/hooks";
import type { Written } from "../messages/lora.generated";
import { type Cell, cellName, type Picture } from "./grid";
import { Saving } from "./saving";

const STYLES = [
  ["peft", "For PEFT"],
  ["diffusers", "For diffusers"],
  ["kohya", "For kohya"],
  [null, "With its own keys"],
] as const;
const ACTIONS = [
  [false, "Zero them"],
  [true, "Take from an earlier step"],
] as const;
/** Zeroing would change nothing for the other flags. */
const HARMFUL = ["non-finite", "outlier"];

interface Group {
  name: string;
  flag: string;
  cells: Cell[];
}

/** The cells of each row that share a flag. */
function flaggedGroups(picture: Picture): Group[] {
  const { rows, columns, flags, flag_names: names, across } = picture;
  const groups: Group[] = [];
  rows.forEach((row, at) => {
    const byFlag = new Map<string, number[]>();
    columns.forEach((_, column) => {
      const flag = names[flags[at * columns.length + column] - 1];
      if (flag && flag !== "untrained") byFlag.set(flag, [...(byFlag.get(flag) ?? []), column]);
    });
    for (const [flag, found] of byFlag) {
      const numbers = ranges(found.map((column) => columns[column] ?? 0));
      const name = `${row.label} ${across}${found.length > 1 ? "s" : ""} ${numbers}`;
      groups.push({ name, flag, cells: found.map((column) => [row.id, column]) });
    }
  });
  return groups;
}

function ranges(numbers: number[]): string {
  const starts = numbers.filter((number, at) => numbers[at - 1] !== number - 1);
  const ends = numbers.filter((number, at) => numbers[at + 1] !== number + 1);
  return starts.map((start, at) => (start === ends[at] ? start : `${start}–${ends[at]}`)).join(", ");
}

/** Saves the adapter in any style, with the chosen experts or modules zeroed or taken from another step. */
export function Repair({ picture, picked, outcome }: { picture: Picture; picked: Cell[]; outcome?: Written }) {
  const call = useCall();
  const job = useJob("lora", "repair");
  const [isOpen, setOpen] = useState(false);
  const [ticks, setTicks] = useState(new Map<string, boolean>());
  // A group that was ticked stays in the list, whatever is clicked or filtered afterwards.
  const listed = useRef(new Map<string, Group>()).current;
  const [saved, setSaved] = useState<{ path: string; style: string | null }>();
  const [takesEarlier, setTakesEarlier] = useState(false);
  const [earlier, setEarlier] = useState("");
  const [style, setStyle] = useState<string | null>("peft");
  if (!isOpen)
    return (
      <div>
        <Button onClick={() => setOpen(true)}>Repair or convert…</Button>
      </div>
    );
  const id = (group: Group) => `${group.name} ${group.flag}`;
  const isTicked = (group: Group) => ticks.get(id(group)) ?? HARMFUL.includes(group.flag);
  for (const [name, group] of listed) if (!isTicked(group)) listed.delete(name);
  const flagged = flaggedGroups(picture);
  const known = [...flagged, ...listed.values()];
  const covered = new Set(known.filter(isTicked).flatMap((group) => group.cells.map(String)));
  const clicked = picked
    .filter((cell) => !covered.has(String(cell)))
    .map((cell) => ({ name: cellName(picture, cell), flag: "clicked", cells: [cell] }));
  const groups = [...new Map([...known, ...clicked].map((group) => [id(group), group])).values()];
  for (const group of groups.filter(isTicked)) listed.set(id(group), group);
  const cells = [
    ...new Map(
      groups.filter(isTicked).flatMap((group) => group.cells.map((cell) => [String(cell), cell] as const)),
    ).values(),
  ];
  const unit = picture.across === "expert" ? "expert" : "module";
  return (
    <div class="lora-part">
      <Section
        title="Repair or convert"
        actions={<Button variant="quiet" icon="close" title="Close" onClick={() => setOpen(false)} />}
      >
        <div class="lora-choices">
          {groups.map((group) => (
            <label key={id(group)} class="row">
              <input
                type="checkbox"
                checked={isTicked(group)}
                onChange={() => setTicks(new Map(ticks).set(id(group), !isTicked(group)))}
              />
              <span class="mono clip">{group.name}</span>
              <span class="muted">{group.flag}</span>
            </label>
          ))}
        </div>
        <div class="row wrap">
          <span class="muted">{counted(cells.length, unit)} chosen. Click any other cell to list it here.</span>
          {cells.length > 0 && (
            <Segmented label="Repair" value={takesEarlier} options={ACTIONS} onChange={setTakesEarlier} />
          )}
          {cells.length > 0 && takesEarlier && (
            <input
              class="grow mono"
              aria-label="The adapter of an earlier step"
              placeholder="run/checkpoint-100"
              value={earlier}
              onInput={(event) => setEarlier(event.currentTarget.value)}
            />
          )}
        </div>
        <Saving
          label="Where to save the adapter"
          firstPath="repaired"
          action="Save the adapter"
          job={job}
          outcome={outcome}
          disabled={cells.length > 0 && takesEarlier && !earlier.trim()}
          next={saved && <Button onClick={() => call("lora.open_saved", saved)}>Open it</Button>}
          onSave={(path, overwrite) => {
            setSaved({ path, style });
            call("lora.repair", {
              across: picture.across,
              cells,
              earlier: takesEarlier ? earlier : "",
              path,
              style,
              overwrite,
            });
          }}
        >
          <Select<string | null> label="Style" value={style} options={STYLES} onChange={setStyle} />
        </Saving>
      </Section>
    </div>
  );
}
