/** The number of keys that each rule matched, in a gutter beside it. */
import { RangeSet, StateEffect, StateField } from "@codemirror/state";
import { GutterMarker, gutter } from "@codemirror/view";

class Count extends GutterMarker {
  constructor(readonly count: number) {
    super();
  }

  override eq(other: Count): boolean {
    return other.count === this.count;
  }

  override toDOM(): Node {
    const label = document.createElement("span");
    label.className = this.count ? "match-count" : "match-count none";
    label.textContent = this.count.toLocaleString("en-US");
    label.title = `This rule matches ${label.textContent} ${this.count === 1 ? "key" : "keys"}`;
    return label;
  }
}

/** Pairs of a line number and its count. */
export const setCounts = StateEffect.define<[number, number][]>();

/** Until the next counts arrive, the old ones move along with their lines. */
const counts = StateField.define<RangeSet<Count>>({
  create: () => RangeSet.empty,
  update(markers, { effects, changes, newDoc }) {
    const fresh = effects.find((effect) => effect.is(setCounts))?.value as [number, number][] | undefined;
    if (!fresh) return markers.map(changes);
    const present = fresh.filter(([line]) => line <= newDoc.lines);
    return RangeSet.of(
      present.map(([line, count]) => new Count(count).range(newDoc.line(line).from)),
      true,
    );
  },
});

export const matchCounts = [counts, gutter({ class: "match-gutter", markers: (view) => view.state.field(counts) })];
