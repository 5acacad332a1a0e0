/** Colours for the rule language. It only looks at the text; Python parses it and reports the errors. */
import { HighlightStyle, StreamLanguage, type StringStream, syntaxHighlighting } from "@codemirror/language";
import { tags } from "@lezer/highlight";

interface Place {
  part: "start" | "keys" | "op" | "arguments";
  inList: boolean;
}

function keyToken(stream: StringStream, place: Place, atStart: boolean): string | null {
  if (atStart && stream.match(/^\/(\\.|[^/\\])*\/?/)) return "regexp";
  if (stream.match("->") || stream.eat("→")) return "operator";
  if (stream.match(/^\{[^{},]*\}/) || stream.match(/^\\\d+/)) return "variableName";
  if (stream.eat("{")) {
    place.inList = true;
    return "atom";
  }
  if (place.inList) {
    if (stream.next() === "}") place.inList = false;
    return "atom";
  }
  if (stream.eat(/[$^]/)) return "operator";
  stream.next();
  return null;
}

function token(stream: StringStream, place: Place): string | null {
  if (stream.sol()) Object.assign(place, { part: "start", inList: false });
  if (stream.eatSpace()) return null;
  if (stream.peek() === "#" && (stream.sol() || /\s/.test(stream.string.charAt(stream.pos - 1)))) {
    const isGuess = stream.match(/^#\s*check\b/);
    stream.skipToEnd();
    return isGuess ? "meta" : "comment";
  }
  const atStart = place.part === "start";
  if (atStart) place.part = "keys";
  if (stream.match(/^"(\\.|[^"\\])*"?/)) return "string";
  if (stream.eat("|")) {
    place.part = "op";
    return "operator";
  }
  if (place.part === "keys") return keyToken(stream, place, atStart);
  if (place.part === "op" && stream.match(/^\w+/)) {
    place.part = "arguments";
    return "keyword";
  }
  if (stream.match(/^-?\d[\d.]*(e-?\d+)?/)) return "number";
  if (!stream.match(/^\w+/)) stream.next();
  return null;
}

const language = StreamLanguage.define<Place>({
  startState: () => ({ part: "start", inList: false }),
  token,
  languageData: { commentTokens: { line: "#" } },
});

const classes = HighlightStyle.define([
  { tag: tags.comment, class: "rule-comment" },
  { tag: tags.meta, class: "rule-guess" },
  { tag: tags.operator, class: "rule-operator" },
  { tag: tags.variableName, class: "rule-capture" },
  { tag: tags.atom, class: "rule-list" },
  { tag: tags.keyword, class: "rule-op" },
  { tag: tags.number, class: "rule-number" },
  { tag: [tags.string, tags.regexp], class: "rule-string" },
]);

export const ruleLanguage = [language, syntaxHighlighting(classes)];
