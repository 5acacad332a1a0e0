import {
  ask,
  Badge,
  type DataSource,
  Notice,
  type PanelDefinition,
  type PanelState,
  Pending,
  ShellContext,
  useShell,
} from "@kit";
import { useEffect, useErrorBoundary, useLayoutEffect, useReducer, useRef, useState } from "preact/hooks";
import { Header } from "./header";
import { loadPanel } from "./panels";
import { Picker, type Role } from "./picker";
import { useHostTheme } from "./theme";

interface AppProps {
  source: DataSource;
  root: ShadowRoot;
  styles: string;
  sentPanels: Record<string, PanelDefinition>;
}

export function App({ source, root, styles, sentPanels }: AppProps) {
  const [, redraw] = useReducer((count: number, _: undefined) => count + 1, 0);
  useLayoutEffect(() => source.subscribe(() => redraw(undefined)), [source]);
  const theme = useHostTheme();
  const [panels, setPanels] = useState(sentPanels);
  const [error, report] = useState("");

  const { state, connection } = source;
  const [picking, setPicking] = useState<Role>();
  const wanted = state.choices.find(({ role, current }) => role === "source" && !current);
  const choice = wanted ?? state.choices.find(({ role }) => role === picking);
  const tabs = wanted ? [] : state.panels.filter((panel) => panel.title);
  // A tab opens without waiting for the kernel, which only remembers it for the next page load.
  const remembered = state.panels[0].settings.tab as string;
  const [chosen, setChosen] = useState(remembered);
  const current = (tabs.find((tab) => tab.name === chosen) ?? tabs[0])?.name;
  const visited = useRef(new Set<string>()).current.add(current);
  const openTab = (name: string) => {
    setChosen(name);
    ask(source, "header.set_setting", { name: "tab", value: name });
  };
  const showTensor = (key: string) => {
    ask(source, "tree.reveal", { key }).then((reply) => reply.error && report(reply.error));
    openTab("tree");
  };
  const hasTree = tabs.some((tab) => tab.name === "tree");

  return (
    <ShellContext.Provider
      value={{ source, state, theme, root, panels, openTab, report, showTensor: hasTree ? showTensor : undefined }}
    >
      <style>
        {styles +
          Object.values(panels)
            .map((panel) => panel.styles ?? "")
            .join("")}
      </style>
      <div class="app" data-theme={theme} data-connection={connection}>
        {!wanted && <Header picking={picking} onPick={(role) => setPicking(role === picking ? undefined : role)} />}
        {choice && (
          <Picker key={choice.role} choice={choice} onClose={wanted ? undefined : () => setPicking(undefined)} />
        )}
        {tabs.length > 1 && <Tabs tabs={tabs} current={current} />}
        {connection === "dead" && (
          <Notice tone="warning">
            The kernel has stopped or restarted, so this view is frozen. Run the cell again.
          </Notice>
        )}
        {error && (
          <Notice tone="error" onClose={() => report("")}>
            {error}
          </Notice>
        )}
        {tabs
          .filter(({ name }) => visited.has(name))
          .map(({ name, title }) => (
            <div
              key={name}
              class="panel"
              data-panel={name}
              role={tabs.length > 1 ? "tabpanel" : "group"}
              {...{ "aria-label": title }}
              hidden={name !== current}
            >
              <PanelBody name={name} onLoad={(panel) => setPanels((loaded) => ({ ...loaded, [name]: panel }))} />
            </div>
          ))}
        {connection === "waiting" && (
          <div class="waiting" role="status">
            Waiting for the kernel, which is busy…
          </div>
        )}
      </div>
    </ShellContext.Provider>
  );
}

function Tabs({ tabs, current }: { tabs: PanelState[]; current: string }) {
  const { openTab } = useShell();
  const onKeyDown = (event: KeyboardEvent) => {
    const at = tabs.findIndex((tab) => tab.name === current);
    const to = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: -1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    const index = (to + tabs.length) % tabs.length;
    openTab(tabs[index].name);
    ((event.currentTarget as HTMLElement).children[index] as HTMLElement).focus();
  };
  return (
    <div class="tabs" role="tablist" aria-label="Views" onKeyDown={onKeyDown}>
      {tabs.map(({ name, title, badge }) => (
        <button
          type="button"
          key={name}
          role="tab"
          aria-selected={name === current}
          tabIndex={name === current ? 0 : -1}
          onClick={() => openTab(name)}
        >
          {title}
          {badge && <Badge tone={badge[1]}>{badge[0]}</Badge>}
        </button>
      ))}
    </div>
  );
}

function PanelBody({ name, onLoad }: { name: string; onLoad(panel: PanelDefinition): void }) {
  const { source, panels, state } = useShell();
  const [crash, retry] = useErrorBoundary();
  const [error, setError] = useState<string>();
  const panel = panels[name];
  useEffect(() => {
    if (!panel) loadPanel(source, name).then(onLoad, (failure) => setError(failure.message));
  }, []);
  if (crash) {
    return (
      <Notice tone="error" onClose={retry}>
        This view could not be drawn: {String(crash)}
      </Notice>
    );
  }
  return panel ? (
    <panel.Component key={state.panels.find((each) => each.name === name)?.generation} />
  ) : (
    <Pending query={{ error }} />
  );
}
