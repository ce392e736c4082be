// A run's jobs, its tasks in time, and a job's kernels.

import { LOWERING, STAGES, address, ask, counted, element, isLowered, link, milliseconds, table } from "./parts.js";

const POLL_MILLISECONDS = 2000;
const MOST_JOBS = 300;
// Between keystrokes only a screenful is drawn.
const [JOBS_WHILE_TYPING, PAUSE_MILLISECONDS] = [40, 300];
const URGENCY = ["failed", "blocked", "running"];

export async function zoo({ run, find = "" }, { signal }) {
  const [summary, grid] = [element("div"), element("div")];
  let report, pause, stages;

  function row(job) {
    const at = { run, model: job.model, target: job.target };
    const reached = stages.indexOf(job.stage === "tune" ? "codegen" : job.stage);
    const cells = stages.map((stage, index) => {
      const here = URGENCY.includes(job.status) ? job.status.replace("blocked", "failed") : "done";
      const state = index < reached ? "done" : index === reached ? here : "";
      return element(`a.cell.${state}`, state ? { href: address({ view: "code", ...at }), title: `${stage}: ${state}` } : {});
    });
    const remark = job.error ?? job.warnings.join("; ");
    return [
      link({ view: "code", ...at }, job.model), job.target, ...cells,
      element(`span.${job.status}`, { title: job.reason ?? "" }, job.status),
      job.kernels ? link({ view: "kernels", ...at }, job.kernels) : "",
      job.max_error?.toExponential(1), milliseconds(job.latency_ms),
      remark && element(job.error ? "span.remark.failed" : "span.remark.compiled", { title: remark }, remark.slice(0, 60) + (remark[60] ? "…" : "")),
    ];
  }

  function drawGrid(most = MOST_JOBS) {
    const matching = report.results.filter((job) => `${job.model} ${job.target} ${job.status}`.includes(find));
    const urgency = (job) => (URGENCY.includes(job.status) ? URGENCY.indexOf(job.status) : URGENCY.length);
    const shown = (matching.length > MOST_JOBS ? matching.toSorted((a, b) => urgency(a) - urgency(b)) : matching).slice(0, most);
    const headings = ["model", "target", ...stages, "status", ">kernels", ">error", ">latency", "remarks"];
    const rest = matching.length - shown.length;
    grid.replaceChildren(table(headings, shown.map(row)), rest ? element("p.faint", {}, `${counted(rest, "more job")}; failures come first, and the filter finds any.`) : "");
  }

  async function refresh() {
    report = await ask("run", { run });
    stages = report.results.some(isLowered) ? LOWERING : STAGES;
    const statuses = Object.entries(Object.groupBy(report.results, (job) => job.status));
    summary.replaceChildren(
      element("div.bar", {},
        element("b", {}, `${report.state}, ${report.seconds.toFixed(0)} s`),
        statuses.map(([status, jobs]) => element(`span.${status}`, {}, `${jobs.length} ${status}`)),
        element("span.faint", {}, `${counted(report.stages.executed, "stage")} executed, ${report.stages.cached} cached`)),
      ...report.notices.map((notice) => element("p.compiled", {}, notice)));
    drawGrid();
    if (report.state === "live") setTimeout(() => signal.aborted || refresh(), POLL_MILLISECONDS);
  }

  await refresh();
  const oninput = (event) => {
    find = event.target.value;
    history.replaceState(null, "", address({ view: "zoo", run, find }));
    drawGrid(JOBS_WHILE_TYPING);
    clearTimeout(pause);
    pause = setTimeout(drawGrid, PAUSE_MILLISECONDS);
  };
  return [summary, element("div", {}, element("input", { type: "search", placeholder: "model, target or status", value: find, oninput })), grid];
}

const COLOURS = ["#e0913a", "#c9b43c", "#69b34c", "#35aaa0", "#3f8fdc", "#8a6fe0", "#cc62b5", "#a8785a"];
const [TUNING_COLOUR, FAILED_COLOUR] = ["#8b94a3", "#e02430"];
const colour = (stage) => COLOURS[STAGES.indexOf(stage)] ?? COLOURS[LOWERING.indexOf(stage)] ?? TUNING_COLOUR;
const [LANE, AXIS, LABEL] = [20, 22, 70];

export async function timeline({ run }, { signal }) {
  const spans = await ask("timeline", { run });
  if (!spans.length) return [element("p.faint", {}, "This run has executed no stage.")];
  const end = spans.reduce((most, span) => Math.max(most, span.start + span.seconds), 0);
  const key = (name, background, own) => {
    const swatch = element("span.swatch");
    swatch.style.background = background;
    const seconds = own.reduce((sum, span) => sum + span.seconds, 0);
    return element("span", {}, swatch, name, element("span.faint", {}, ` ${seconds.toFixed(1)} s`));
  };
  const [byStage, failed] = [Map.groupBy(spans, (span) => span.stage), spans.filter((span) => span.failed)];
  const legend = [...new Set([...(spans.some(isLowered) ? LOWERING : STAGES), ...byStage.keys()])].map((stage) => key(stage, colour(stage), byStage.get(stage) ?? []));
  if (failed.length) legend.push(key("failed", FAILED_COLOUR, failed));
  const charts = [...Map.groupBy(spans, (span) => span.node)].map(([node, own]) => [
    element("h2", {}, node, element("span.faint", {}, ` · ${counted(own.length, "stage")}`)), chart(own, end, run, signal)]);
  const rows = failed.slice(0, MOST_JOBS).map(({ model, target, stage, node, start, seconds }) =>
    [link({ view: "code", run, model, target }, model), target, element("span.failed", {}, stage), node, `${start.toFixed(2)} s`, `${seconds.toFixed(2)} s`]);
  const failures = rows.length ? [
    element("p", {}, `${counted(failed.length, "stage")} failed${failed.length > rows.length ? `; these are the first ${rows.length}` : ""}.`),
    table(["model", "target", "stage", "node", ">start", ">time"], rows)] : [];
  return [element("div.bar", {}, legend), ...charts, failures];
}

function chart(spans, end, run, signal) {
  const lanes = [];
  for (const span of spans) {
    const lane = lanes.find((own) => own.at(-1).start + own.at(-1).seconds <= span.start);
    lane ? lane.push(span) : lanes.push([span]);
  }
  const canvas = element("canvas");
  canvas.style.height = `${lanes.length * LANE + AXIS}px`;
  const paint = () => {
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
    const [pen, scale] = [canvas.getContext("2d"), canvas.clientWidth / end];
    pen.scale(devicePixelRatio, devicePixelRatio);
    lanes.forEach((lane, index) => lane.forEach((span) => {
      const width = Math.max(span.failed ? 3 : 0.5, span.seconds * scale - 1);
      pen.fillStyle = span.failed ? FAILED_COLOUR : colour(span.stage);
      pen.fillRect(Math.min(span.start * scale, canvas.clientWidth - width), index * LANE, width, LANE - 3);
    }));
    pen.fillStyle = "#888";
    pen.font = "12px system-ui, sans-serif";
    const unit = 10 ** Math.floor(Math.log10(LABEL / scale));
    const step = [1, 2, 5, 10].map((times) => times * unit).find((seconds) => seconds * scale >= LABEL);
    for (let tick = 0; tick * step * scale + LABEL < canvas.clientWidth; tick++) pen.fillText(`| ${+(tick * step).toPrecision(3)} s`, tick * step * scale, lanes.length * LANE + 14);
  };
  const under = ({ offsetX, offsetY }) => {
    const moment = (offsetX / canvas.clientWidth) * end;
    return lanes[Math.floor(offsetY / LANE)]?.find((span) => span.start <= moment && moment <= span.start + span.seconds);
  };
  canvas.onmousemove = (event) => {
    const span = under(event);
    canvas.title = span ? `${span.model} · ${span.target} · ${span.stage}${span.failed ? " failed" : ""} · ${span.seconds.toFixed(2)} s` : "";
  };
  canvas.onclick = (event) => {
    const span = under(event);
    if (span) location.assign(address({ view: "code", run, model: span.model, target: span.target }));
  };
  const watcher = new ResizeObserver(paint);
  watcher.observe(canvas);
  signal.addEventListener("abort", () => watcher.disconnect());
  return canvas;
}

export async function kernels({ run, model, target }) {
  const found = await ask("model", { run, model, target });
  if (isLowered(found.result)) return [element("p.faint", {}, "A run of `dawn lower` has no kernels.")];
  const time = (kernel) => found.kernel_ms[kernel.id] ?? 0;
  const total = found.kernels.reduce((sum, kernel) => sum + time(kernel), 0);
  const rows = found.kernels.toSorted((a, b) => time(b) - time(a)).map((kernel) => {
    const bar = element("span.share");
    bar.style.width = `${(160 * time(kernel)) / total}px`;
    const launch = found.launches.findIndex((each) => each.kernel === kernel.id) + 1;
    return [
      element("span.mono", {}, link({ view: "code", run, model, target, launch }, kernel.id)), kernel.class,
      kernel.at_load === kernel.launches ? `${kernel.launches} at load` : kernel.launches,
      time(kernel) ? milliseconds(time(kernel)) : "", time(kernel) ? bar : "", kernel.registers,
      kernel.spills ? element("span.compiled", {}, kernel.spills) : kernel.spills,
      kernel.shared_bytes ? `${(kernel.shared_bytes / 1024).toFixed(1)} KiB` : "",
      kernel.occupancy == null ? "" : `${Math.round(kernel.occupancy * 100)}%`,
      kernel.matrix_instruction?.replace(/\.aligned|\.row\.col.*/g, ""), kernel.schedule,
    ];
  });
  const headings = ["kernel", "class", ">launches", ">time", "share", ">registers", ">spills", ">shared", ">occupancy", "matrix", "schedule"];
  const note = total ? "A kernel's time is that of its launches in one call during verify." : "Kernels are timed only when verify runs on a real device.";
  return [table(headings, rows), element("p.faint", {}, note)];
}
