import { Button, Icon, Notice, type Tone } from "@kit";
import { useState } from "preact/hooks";
import type { Sentence } from "../messages/lora.generated";

const FIRST_NOTES = 5;

/** The first note stands out, in the tone `sound` if it tells of no fault. The rest are a list under it. */
export function Notes({ notes, sound }: { notes: Sentence[]; sound: Tone }) {
  const [showsAll, setShowsAll] = useState(false);
  const [first, ...rest] = showsAll || notes.length <= FIRST_NOTES + 1 ? notes : notes.slice(0, FIRST_NOTES);
  const hidden = notes.length - rest.length - 1;
  return (
    <div class="lora-notes">
      <Notice tone={first.level === "info" ? sound : first.level}>
        <b>{first.text}</b>
      </Notice>
      {rest.map(({ level, text }) => (
        <div key={text} class="lora-note">
          <span class={level === "info" ? "muted" : `text-${level}`}>
            <Icon name={level === "info" ? "info" : "alert"} />
          </span>
          <span>{text}</span>
        </div>
      ))}
      {hidden > 0 && (
        <div>
          <Button variant="quiet" onClick={() => setShowsAll(true)}>
            Show {hidden} more
          </Button>
        </div>
      )}
    </div>
  );
}
