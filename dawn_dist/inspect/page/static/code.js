// A job's stages side by side. A click on a line lights up all that shares its ops.

import { LOWERING, address, ask, choice, coloured, counted, element, isLowered, link } from "./parts.js";

const PANES = [["import", "ir"], ["linalg", "ir"], ["partition", "kernel"], ["schedule", "ir"], ["llvm", "ir"], ["codegen", "assembly"]];
const LINE = 18;
// An op's first lines are mostly constants and addresses, so a pane scrolls to these.
const ARITHMETIC = /fma|fmul|mulf|mma|math\.|matmul|aten\.|sqrt/;

// A row for each source line. A launch lists the op that does a line's work before the views that it reads through.
function described(ops, hasKernels) {
  return [...Map.groupBy(ops, (op) => `${op.module} ${op.source}`).values()].map((own) =>
    element("div", {},
      own.map((op, index) => [index ? ", " : "", element("b", {}, `op ${op.id} ${op.kind}`),
        op.kernels.length || !hasKernels ? "" : element("span.compiled", {}, " (in no kernel: it was folded or removed)")]),
      ` ${own[0].module} `, element("span.faint", {}, own[0].source)));
}

// Only the lines in sight are in the page, however long the text is.
class Pane {
  lines = [];
  lit = new Set();

  constructor(stage, part, picked, step, title = stage) {
    Object.assign(this, { stage, part, picked, step, title, inKernel: !["import", "linalg", ...LOWERING].includes(stage) });
    this.rows = element("div.rows");
    this.scroller = element("div.scroller", { onscroll: () => this.draw() }, this.rows);
    this.heading = element("h2");
    this.root = element("section.pane", { id: stage }, this.heading, this.scroller);
    new ResizeObserver(() => this.draw()).observe(this.scroller);
  }

  async load(job, kernel) {
    const wanted = this.inKernel ? kernel : "";
    if (wanted === this.kernel) return;
    this.kernel = wanted;
    const text = await ask("text", { ...job, stage: this.stage, part: this.part, step: this.step, kernel: wanted }).catch((error) => ({ lines: [], error }));
    if (wanted !== this.kernel) return;
    this.lines = text.lines;
    this.rows.style.height = `${this.lines.length * LINE}px`;
    this.scroller.replaceChildren(text.error ? element("p.faint", {}, text.error.message) : this.rows);
  }

  light(isLit, leading, passes, scrolls) {
    this.lit = new Set(this.lines.flatMap(([, places], index) => (places.some(isLit) ? [index] : [])));
    const count = this.lit.size ? `${this.lit.size} of ${counted(this.lines.length, "line")}` : counted(this.lines.length, "line");
    this.heading.replaceChildren(this.title, element("span.faint", {}, count), ["import", "parse"].includes(this.stage) ? "" : link(passes, "passes"));
    const own = [...this.lit].filter((index) => !this.inKernel && this.lines[index][1].includes(leading));
    const lit = own.length ? own : [...this.lit];
    const first = lit.find((index) => ARITHMETIC.test(this.lines[index][0])) ?? lit[0];
    this.goal = scrolls && lit.length ? Math.max(0, first - 4) * LINE : null;
    this.draw();
  }

  draw() {
    if (this.goal != null && this.scroller.clientHeight) [this.scroller.scrollTop, this.goal] = [this.goal, null];
    const first = Math.floor(this.scroller.scrollTop / LINE);
    const shown = this.lines.slice(first, first + Math.ceil(this.scroller.clientHeight / LINE) + 1);
    this.rows.replaceChildren(...shown.map(([text, places], offset) => {
      const index = first + offset;
      const row = element(this.lit.has(index) ? "div.lit" : "div", { onclick: () => this.picked(this, places) },
        element("span.gutter", {}, index + 1), coloured(text));
      row.style.top = `${index * LINE}px`;
      return row;
    }));
  }
}

export async function code(at) {
  const job = { run: at.run, model: at.model, target: at.target };
  const { result, ops, launches, passes: steps } = await ask("model", job);
  const failure = result.error && element("p.failed", {}, `Failed in ${result.failed_stage}: ${result.error}`);
  if (!ops.length) return [failure || element("p.faint", {}, "It has not been imported yet.")];
  let chosen = (at.op ?? "").split(",").map(Number).filter((id) => ops[id - 1]);
  const holds = (launch) => launch.origins.some((origins) => origins.some((id) => chosen.includes(id)));
  const launchFor = () => launches.findIndex((launch) => !launch.at_load && holds(launch)) + 1 || launches.findIndex(holds) + 1;
  const ofFailure = launches.findIndex((launch) => launch.kernel === result.failure?.kernel) + 1;
  let number = launches[at.launch - 1] ? Number(at.launch) : launchFor() || ofFailure || launches.findIndex((launch) => !launch.at_load) + 1;
  const [bar, origin] = [element("div.bar"), element("div.origin")];

  function picked(pane, places) {
    chosen = [...new Set(pane.inKernel ? places.flatMap((position) => launches[number - 1].origins[position - 1] ?? []) : places)];
    if (!pane.inKernel) number = launchFor() || number;
    history.replaceState(null, "", address({ view: "code", ...job, launch: number, step: at.step, op: chosen.join(",") }));
    show(pane);
  }

  const step = steps[at.step - 1] ? Number(at.step) : steps.length;
  const panes = isLowered(result)
    ? [new Pane("parse", "ir", picked), ...(step ? [new Pane("lower", "ir", picked, step, steps[step - 1])] : [])]
    : PANES.slice(0, launches.length ? undefined : 2).map(([stage, part]) => new Pane(stage, part, picked));

  async function show(clicked) {
    const launch = launches[number - 1];
    await Promise.all(panes.map((pane) => pane.load(job, launch?.kernel)));
    const isChosen = (id) => chosen.includes(id);
    for (const pane of panes) {
      const passes = { view: "passes", ...job, stage: pane.stage, kernel: pane.inKernel && pane.stage !== "partition" && launch.kernel, op: chosen.join(",") };
      pane.light(pane.inKernel ? (position) => launch.origins[position - 1]?.some(isChosen) : isChosen, chosen[0], passes, pane !== clicked);
    }
    const named = (each) => ops[each.origins.flat().reduce((most, id) => Math.max(most, id), 1) - 1];
    const options = launches.map((each, index) => [index + 1, `${index + 1} · ${each.kernel} · ${named(each).module || named(each).name}${each.at_load ? " · at load" : ""}`]);
    bar.replaceChildren(launches.length ? choice("launch", options, number, (launch) => location.assign(address({ view: "code", ...job, launch }))) : "");
    if (step) bar.replaceChildren(choice("after", steps.map((name, index) => [index + 1, `${index + 1} · ${name}`]), step, (other) => location.assign(address({ view: "code", ...job, step: other, op: chosen.join(",") }))));
    origin.replaceChildren(...(chosen.length ? described(chosen.map((id) => ops[id - 1]), !isLowered(result)) : [element("p.faint", {}, "Click a line to see where it came from and what it became.")]));
  }

  await show();
  return [failure, bar, origin, element("div.panes", {}, panes.map((pane) => pane.root))];
}
