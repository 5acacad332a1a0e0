import type { SavedNode, SavedTree, TreeRow } from "../messages/tree.generated";
import { naturally, type Tensor } from "./tensors";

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
      const sorted = by === "name" ? nodes : nodes.toSorted((a, b) => a.line[size] - b.line[size]);
      for (const node of descending ? sorted.toReversed() : sorted) {
        lines.push({ ...node.line, parent });
        if (!node.line.open) continue;
        add(
          node.children.length ? node.children : this.listed(this.tensorsOf(node), node.line.address),
          lines.length - 1,
        );
      }
    };
    add(matches ? this.listed(matches, []) : this.tree.nodes, -1);
    return lines;
  }

  /** The nodes on the way to a place, itself last; none for a key in a list. */
  wayTo(address: number[]): SavedNode[] {
    const way: SavedNode[] = [];
    for (const [depth, index] of address.entries()) {
      const node = (depth ? way[depth - 1].children : this.tree.nodes).find(
        (each) => each.line.address[depth] === index,
      );
      if (!node) return [];
      way.push(node);
    }
    return way;
  }

  tensorsOf(node: SavedNode): Tensor[] {
    return [...node.rows.map((row) => this.tensors[row]), ...node.children.flatMap((child) => this.tensorsOf(child))];
  }

  expand(everything: boolean, nodes = this.tree.nodes): void {
    for (const node of nodes.filter(({ line }) => line.open !== null)) {
      node.line.open = everything && node.children.length > 0;
      this.expand(everything, node.children);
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
        example: tensor.key,
        parameter: tensor.parameter ?? "",
        badges: this.badges.get(tensor.key) ?? [],
      }))
      .sort((a, b) => naturally(a.key, b.key))
      .map((line) => ({ line, children: [], rows: [] }));
  }
}
