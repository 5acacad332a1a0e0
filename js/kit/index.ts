// All that a panel may import from the shell, as "@kit".
export * from "./controls";
export * from "./data";
export * from "./format";
export * from "./goto";
export * from "./heatmap";
export * from "./histogram";
export * from "./shell";
export * from "./source";
export * from "./surface";
export * from "./table";
