// What each pass of a stage changed, and what changed between two runs.

import { LOWERING, STAGES, ask, choice, counted, element, folded, go, isLowered, link, place, table } from "./parts.js";

const OPEN_ROWS = 40;
const MOST_REWRITES = 200;

export async function passes({ run, model, target, stage, kernel, op, rewrite }) {
  const job = { run, model, target };
  const { kernels, result } = await ask("model", job);
  const stages = isLowered(result) ? LOWERING.slice(1) : STAGES.slice(1, 6);
  stage ??= stages[0];
  const perKernel = STAGES.indexOf(stage) > STAGES.indexOf("partition");
  kernel = perKernel ? (kernel ?? (op ? "" : kernels[0]?.id)) : "";
  const bar = element("div.bar", {},
    choice("stage", stages.map((name) => [name, name]), stage, (chosen) => go({ stage: chosen, rewrite: "" })),
    perKernel && choice("kernel", [["", op ? "those with the op" : "the first"], ...kernels.map((each) => [each.id, `${each.id} · ${each.class}`])], kernel, (chosen) => go({ kernel: chosen, rewrite: "" })),
    element("label.faint", {}, "op ", element("input", { value: op ?? "", placeholder: "id, name, module or file:line", size: 28, onchange: (event) => go({ op: event.target.value, kernel: "", rewrite: "" }) })),
    rewrite && link({ ...place(), rewrite: "" }, "all steps"));
  let replays;
  try {
    replays = await ask("passes", { ...job, stage, kernel, op, rewrite });
  } catch (error) {
    return [bar, element("p.failed", { role: "alert" }, error.message)];
  }
  const alone = (rewrites, kernel) => rewrites.filter((each) => each.number).slice(0, MOST_REWRITES).map((each) =>
    [link({ ...place(), stage, kernel, rewrite: each.number }, `${each.number} · ${each.pattern}`), " "]);
  const step = ({ name, seconds, removed, added, rewrites, hunks, printed, remark }, kernel) => [folded(
    [name, seconds != null && element("span.faint", {}, `${(seconds * 1000).toFixed(1)} ms`), element("span.removed", {}, `−${removed}`), element("span.added", {}, `+${added}`),
      [...new Set(rewrites.map((rewrite) => rewrite.pattern))].map((pattern) => element("span.type", {}, pattern))],
    hunks, Boolean(rewrite) || hunks.flat().length <= OPEN_ROWS),
    !rewrite && rewrites.some((each) => each.number) && element("p.faint", {}, "Alone: ", alone(rewrites, kernel)),
    remark && element("p.faint", {}, remark), printed && element("pre.printed", {}, printed)];
  return [bar, ...replays.map((replay) => [
    replay.kernel && element("h2", {}, `kernel ${replay.kernel}`),
    replay.matches === false && element("p.compiled", {}, "This replay's output is not the stored one: the run's was edited, or Dawn or its tools have changed."),
    ...replay.steps.flatMap((each) => step(each, replay.kernel)),
    replay.failure && folded(element("span.failed", {}, `${replay.failure.step ?? stage} failed: ${replay.failure.message}. It was given:`),
      [replay.given.split("\n").map((text, index) => ({ mark: " ", number: index + 1, text }))], true),
    replay.idle_steps > 0 && element("p.faint", {}, `${counted(replay.idle_steps, "other step")} changed nothing of it.`),
  ])];
}

export async function diff({ run, before, model, target, stage }, { runs }) {
  const index = runs.findIndex((each) => each.run === run);
  before ??= runs[index]?.parent ?? runs[index + 1]?.run;
  if (!before) return [element("p.faint", {}, "There is no earlier run to compare this one with.")];
  const options = runs.map((each) => [each.run, [each.name, each.run].filter(Boolean).join(" · ")]);
  const bar = element("div.bar", {}, choice("since", options, before, (chosen) => go({ before: chosen })));
  if (model && stage) {
    bar.append(choice("stage", (isLowered({ target }) ? LOWERING : STAGES.slice(0, 6)).map((name) => [name, name]), stage, (chosen) => go({ stage: chosen })));
    const texts = await ask("text-diff", { run, before, model, target, stage });
    const title = (text) => (text.before || text.after ? `kernel ${[...new Set([text.before ?? "none", text.after ?? "none"])].join(" → ")}` : stage);
    return [bar, texts.length ? texts.map((text) => folded(title(text), text.hunks, texts.length <= 3)) : element("p.faint", {}, "They differ in nothing but numbering and locations, if at all.")];
  }
  const found = await ask("diff", { run, before });
  const moved = (change, shown) => change && `${shown(change.before)} → ${shown(change.after)}`;
  const row = (job) => {
    const first = job.first_stage && `${job.first_stage} (${job.parts.join(", ")})`;
    const hasText = first && job.first_stage !== "link";
    return [
      job.model, job.target, [...new Set([job.before, job.after])].map((status, side) => [side ? " → " : "", element(`span.${status}`, {}, status)]),
      hasText ? link({ view: "diff", run, before, model: job.model, target: job.target, stage: job.first_stage }, first) : first,
      moved(job.error, (error) => error.toExponential(1)), moved(job.spills, String), moved(job.latency_ms, (ms) => `${ms.toPrecision(3)} ms`),
    ];
  };
  const changed = found.changed.filter((job) => job.before && job.after);
  const lone = found.changed.length - changed.length;
  const groups = [["Newly failing", found.newly_failing], ["Newly fixed", found.newly_fixed], ["Changed", changed]];
  const headings = ["model", "target", "status", "first difference", "error", "spills", "latency"];
  return [
    bar, ...groups.filter(([, jobs]) => jobs.length).map(([title, jobs]) => [element("h2", {}, title), table(headings, jobs.map(row))]),
    element("p.faint", {}, `${counted(found.unchanged, "job")} unchanged${lone ? `, and ${lone} in only one of the two` : ""}.`),
  ];
}
