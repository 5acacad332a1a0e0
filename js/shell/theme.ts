import { useEffect, useState } from "preact/hooks";

const PREFERS_DARK = "(prefers-color-scheme: dark)";

function hostTheme(): "light" | "dark" {
  const { body, documentElement: html } = document;
  const jupyter = body.dataset.jpThemeLight;
  if (jupyter) return jupyter === "false" ? "dark" : "light";
  // marimo, Colab and VS Code, in that order.
  const stated = `${body.dataset.theme} ${html.getAttribute("theme")} ${body.className}`;
  if (/\blight\b/.test(stated)) return "light";
  return /\bdark\b|vscode-high-contrast/.test(stated) || matchMedia(PREFERS_DARK).matches ? "dark" : "light";
}

export function useHostTheme(): "light" | "dark" {
  const [theme, setTheme] = useState(hostTheme);
  useEffect(() => {
    const update = () => setTheme(hostTheme());
    const observer = new MutationObserver(update);
    for (const element of [document.body, document.documentElement]) observer.observe(element, { attributes: true });
    const media = matchMedia(PREFERS_DARK);
    media.addEventListener("change", update);
    update();
    return () => {
      observer.disconnect();
      media.removeEventListener("change", update);
    };
  }, []);
  return theme;
}
