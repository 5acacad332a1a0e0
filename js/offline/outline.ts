import type { Tone } from "@kit";
import type { TreeRow } from "../tree/rows";
import { naturally, type Tensor } from "./tensors";

export interface SavedNode extends TreeRow {
  children?: SavedNode[];
  /** A tensor's rows of the frame; several where it is folded. */
  rows?: number[];
}

export interface SavedTree {
  nodes: SavedNode[];
  badges: [label: string, tone: Tone, rows: Float64Array][];
}

/** The tree as the kernel folded it. The page does not fold again, so under a filter it lists the keys that match. */
export class SavedOutline {
  private readonly badges = new Map<string, TreeRow["badges"]>();

  constructor(
    private readonly tree: SavedTree,
    private readonly tensors: Tensor[],
  ) {
    for (const [label, tone, rows] of tree.badges) {
      for (const { key } of Array.from(rows, (row) => tensors[row])) {
        this.badges.set(key, [...(this.badges.get(key) ?? []), [label, tone, 1]]);
      }
    }
  }

  lines(matches: Tensor[] | null, by: string, descending: boolean): TreeRow[] {
    const size = by as "params";
    const lines: TreeRow[] = [];
    const add = (nodes: SavedNode[], parent: number) => {
      const sorted = by === "name" ? nodes : nodes.toSorted((a, b) => a[size] - b[size]);
      for (const node of descending ? sorted.toReversed() : sorted) {
        lines.push({ ...node, parent });
        if (node.open) add(node.children ?? this.listed(this.tensorsOf(node), node.address), lines.length - 1);
      }
    };
    add(matches ? this.listed(matches, []) : this.tree.nodes, -1);
    return lines;
  }

  /** The nodes on the way to a place, itself last; none for a key in a list. */
  wayTo(address: number[]): SavedNode[] {
    const way: SavedNode[] = [];
    for (const [depth, index] of address.entries()) {
      const node = (depth ? way[depth - 1].children : this.tree.nodes)?.find((each) => each.address[depth] === index);
      if (!node) return [];
      way.push(node);
    }
    return way;
  }

  tensorsOf(node: SavedNode): Tensor[] {
    return node.rows?.map((row) => this.tensors[row]) ?? node.children?.flatMap((child) => this.tensorsOf(child)) ?? [];
  }

  expand(everything: boolean, nodes = this.tree.nodes): void {
    for (const node of nodes.filter(({ open }) => open !== null)) {
      node.open = everything && Boolean(node.children);
      this.expand(everything, node.children ?? []);
    }
  }

  private listed(tensors: Tensor[], address: number[]): SavedNode[] {
    const line = { address: [...address, -1], parent: -1, repeats: 1, open: null, tensors: 1 };
    return tensors
      .map((tensor) => ({
        ...tensor,
        ...line,
        label: tensor.key,
        path: tensor.key,
        badges: this.badges.get(tensor.key) ?? [],
      }))
      .sort((a, b) => naturally(a.key, b.key));
  }
}
