// Builds each js/<name>/index.tsx into ckpt_widgets/static/<name>.js: all of them, or those named as arguments.
import { existsSync, mkdirSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { build, transform } from "esbuild";

const source = fileURLToPath(new URL(".", import.meta.url));
const output = join(source, "..", "ckpt_widgets", "static");
const entry = (name) => join(source, name, "index.tsx");

// These run on their own. Any other is a panel: a function that the shell calls with its Preact and its kit.
const HOSTS = ["shell", "offline"];
const AS_PANEL = {
  format: "cjs",
  external: ["preact", "preact/*", "@kit"],
  banner: { js: "export default function(require,module){" },
  footer: { js: "}" },
};

const cssAsText = {
  name: "css-as-text",
  setup(bundler) {
    bundler.onLoad({ filter: /\.css$/ }, async ({ path }) => {
      const { code } = await transform(readFileSync(path), { loader: "css", minify: true, target: "chrome100" });
      return { contents: code, loader: "text" };
    });
  },
};

async function buildOne(name) {
  const { outputFiles } = await build({
    entryPoints: [entry(name)],
    bundle: true,
    minify: true,
    write: false,
    target: "es2022",
    plugins: [cssAsText],
    ...(HOSTS.includes(name) ? { format: "esm" } : AS_PANEL),
  });
  // Renamed into place, so that a running kernel never reads half a file.
  const partial = join(output, `${name}.${process.pid}.partial`);
  writeFileSync(partial, outputFiles[0].contents);
  renameSync(partial, join(output, `${name}.js`));
}

mkdirSync(output, { recursive: true });
const asked = process.argv.slice(2);
const names = asked.length ? asked : readdirSync(source).filter((name) => existsSync(entry(name)));
// The bundle of a folder that is gone must not ship.
for (const file of readdirSync(output)) {
  if (file.endsWith(".js") && !existsSync(entry(file.slice(0, -3)))) rmSync(join(output, file), { force: true });
}
const results = await Promise.allSettled(names.map(buildOne));
const failed = names.filter((_, index) => results[index].status === "rejected");
if (failed.length) {
  console.error(`Not built: ${failed.join(", ")}`);
  process.exitCode = 1;
}
