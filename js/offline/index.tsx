// The script of a saved page: the same shell and views, served from what the page holds.
import { mount } from "../shell/mount";
import { type Saved, SavedSource } from "./source";

const fromBase64 = (text: string) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

const packed = new Blob([fromBase64(document.getElementById("saved")?.textContent ?? "")]);
const saved: Saved = await new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json();
saved.recording.buffers = (saved.recording.buffers as unknown as string[]).map(fromBase64);
await mount(document.querySelector("main") as HTMLElement, new SavedSource(saved));
