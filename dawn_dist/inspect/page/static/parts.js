// What the views share. Text from a store enters the page only through `element`, and so only as text.

export const STAGES = ["import", "linalg", "partition", "schedule", "llvm", "codegen", "link", "verify"];
// A job of `dawn lower` has these instead, and no real target.
export const LOWERING = ["parse", "lower"];
export const isLowered = (job) => job.target === "mlir";

export function element(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = Object.assign(document.createElement(name), properties);
  made.classList.add(...classes.filter(Boolean));
  for (const child of children.flat(Infinity)) if (child || child === 0) made.append(child);
  return made;
}

export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

const encoded = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value || value === 0));

export const address = (fields) => `#${encoded(fields)}`;

export const link = (fields, ...children) => element("a", { href: address(fields) }, children);

export const go = (changes) => location.assign(address({ ...place(), ...changes }));

const token = new URLSearchParams(location.search).get("token");

export async function ask(view, fields = {}) {
  const response = await fetch(`api/${view}?${encoded({ ...fields, token })}`);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

const MOST_OPTIONS = 200;

// Laying out thousands of options takes most of a second, so a long list is filled when it is first used.
export function choice(label, options, current, chosen) {
  const isCurrent = ([value]) => `${value}` === `${current}`;
  const items = (some) => some.map((option) => element("option", { value: option[0], selected: isCurrent(option) }, option[1]));
  const fill = () => select.length < options.length && select.replaceChildren(...items(options));
  const select = element("select", { onchange: (event) => chosen(event.target.value), onpointerdown: fill, onfocus: fill },
    items(options.length > MOST_OPTIONS ? options.filter(isCurrent) : options));
  return element("label.faint", {}, `${label} `, select);
}

// A heading that starts with ">" is for numbers. A column that no row fills is left out.
export function table(headings, rows) {
  const kept = headings.map((_, column) => rows.some((row) => row[column] || row[column] === 0));
  const cells = (tag, row) =>
    element("tr", {}, row.map((cell, column) => kept[column] && element(headings[column][0] === ">" ? `${tag}.number` : tag, {}, cell)));
  const head = cells("th", headings.map((heading) => heading.replace(">", "")));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, rows.map((row) => cells("td", row))));
}

export const milliseconds = (value) => (value == null ? "" : `${value.toFixed(value < 1 ? 3 : 1)} ms`);

export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

const TOKEN = new RegExp(
  [
    /(?<comment>(?:\/\/|(?:^|\s)[#;] ).*)/,
    /(?<literal>"[^"]*"|(?<![\w.%])-?\$?(?:0[xf][\dA-Fa-f]+|\d+(?:\.\d+)?(?:[eE][-+]\d+)?)\b)/,
    /(?<name>[%^@][\w.$-]+|\b[sva](?:\d+\b|\[\d+:\d+\]))/,
    /(?<type>!?\b(?:torch\.vtensor|tensor|memref|vector)<[^<>]*>|\b(?:[if]\d+|bf16|index|float|half|double|ptr)\b)/,
    /(?<op>(?<=^\s+|= |= tail )[a-z][\w.]*)/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

export function coloured(text) {
  const pieces = [];
  let end = 0;
  for (const token of text.slice(0, 2000).matchAll(TOKEN)) {
    const kind = Object.keys(token.groups).find((name) => token.groups[name]);
    pieces.push(text.slice(end, token.index), element(`span.${kind}`, {}, token[0]));
    end = token.index + token[0].length;
  }
  return [...pieces, text.slice(end)];
}

const MOST_ROWS = 3000;

// Its lines are built when it is first opened.
export function folded(summary, hunks, open) {
  const details = element("details.step", { open }, element("summary", {}, summary));
  const row = ({ mark, number, text }) =>
    element({ "-": "div.minus", "+": "div.plus" }[mark] ?? "div", {}, element("span.gutter", {}, number || ""), `${mark} `, coloured(text));
  const fill = () => {
    if (details.children.length > 1) return;
    let room = MOST_ROWS;
    for (const hunk of hunks) {
      if (room > 0) details.append(element("div.hunk", {}, hunk.slice(0, room).map(row)));
      room -= hunk.length;
    }
    if (room < 0) details.append(element("div.hunk.faint", {}, `  ${counted(-room, "more line")}; the command prints them all`));
  };
  details.addEventListener("toggle", fill);
  if (open) fill();
  return details;
}
