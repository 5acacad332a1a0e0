import { useState } from "preact/hooks";
import { Button } from "./controls";
import { formatShape } from "./format";

interface GoToProps {
  shape: number[];
  onGo(index: number[]): void;
}

/** A box for the index of an element, such as "3, 17" or "[3][-1]". */
export function GoTo({ shape, onGo }: GoToProps) {
  const [text, setText] = useState("");
  const [error, setError] = useState("");
  const go = () => {
    const parts = text.split(/[\s,;()[\]]+/).filter(Boolean);
    const index = parts.map((part, axis) => Number(part) + (Number(part) < 0 ? shape[axis] : 0));
    const outside = index.findIndex((at, axis) => at < 0 || at >= shape[axis]);
    if (index.length !== shape.length || !index.every(Number.isInteger)) {
      setError(`Give one whole number for each axis of ${formatShape(shape)}.`);
    } else if (outside >= 0) {
      setError(`Axis ${outside} runs from 0 to ${shape[outside] - 1}.`);
    } else {
      setError("");
      onGo(index);
    }
  };
  return (
    <div class="row wrap small">
      <input
        class="grow mono"
        aria-label="Go to an element"
        aria-invalid={Boolean(error)}
        placeholder={`Go to an element: ${shape.map((size) => size - 1).join(", ")}`}
        value={text}
        onInput={(event) => setText(event.currentTarget.value)}
        onKeyDown={(event) => event.key === "Enter" && go()}
      />
      <Button onClick={go}>Go</Button>
      {error && (
        <span class="text-error full-line" role="alert">
          {error}
        </span>
      )}
    </div>
  );
}
