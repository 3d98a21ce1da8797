// Model text reaches the page only as text nodes, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const PAGE = 10;
const BLUE = "#2a5db0";
const CONFIG = { displayModeBar: false, responsive: true };

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child !== null));
  return node;
}
const number = (value) => (value === null || value === undefined ? "–" : String(+value.toPrecision(4)));
const points = (value) => (value > 0 ? "+" : "") + (100 * value).toFixed(1);

function fill(table, rows) {
  rows.forEach((cells, at) => table.append(el("tr", "", ...cells.map((cell) => el(at ? "td" : "th", "", cell)))));
}

function showArms() {
  const arms = data.arms;
  const y = arms.map((arm) => arm.name);
  const error = { array: arms.map((a) => a.accuracy_high - a.accuracy), arrayminus: arms.map((a) => a.accuracy - a.accuracy_low) };
  const traces = [
    { y, x: arms.map((a) => a.accuracy), name: "accuracy", mode: "markers", marker: { size: 11, color: BLUE }, error_x: error },
    { y, x: arms.map((a) => a.strict_accuracy), name: "strict", mode: "markers", marker: { size: 9, symbol: "x-thin-open", color: "#c2452d" } },
  ];
  const axes = { xaxis: { tickformat: ".0%", hoverformat: ".1%", rangemode: "tozero" }, yaxis: { autorange: "reversed" } };
  Plotly.newPlot("arms-chart", traces, { ...axes, height: 230, margin: { l: 80, r: 10, t: 10, b: 30 } }, CONFIG);
  fill($("#pairs"), [
    ["paired", "points", "95% interval", "p", "fixed", "broken"],
    ...data.verdict.pairs.map((p) => [
      `${p.arm} − ${p.against}`, points(p.difference), `${points(p.low)} to ${points(p.high)}`, p.p_value.toPrecision(2), p.fixed, p.broken,
    ]),
  ]);
  const names = [...new Set(arms.flatMap(Object.keys))].filter((name) => name !== "name").sort();
  const cell = (value) => (typeof value === "string" ? value : number(value));
  fill($("#figures"), [["", ...y], ...names.map((name) => [name.replaceAll("_", " "), ...arms.map((arm) => cell(arm[name]))])]);
}

function showCurves() {
  const { grpo, validation, sft } = data.curves;
  const rewards = Object.keys(grpo).filter((name) => name === "reward" || name.startsWith("reward/")).sort();
  const others = ["accuracy", "length", "truncated", "entropy", "no_signal", "kl", "valid_calls", "mean_turns"];
  const charts = [
    ...rewards.map((name) => [name, grpo[name], true]),
    ["validation accuracy", validation.accuracy, true],
    ...others.map((name) => [name.replaceAll("_", " "), grpo[name], true]),
    ["SFT loss", sft.loss, false],
  ].filter(([, curve]) => curve);
  const marks = data.edits.map((x) => ({ type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line: { dash: "dot", color: "#c2452d" } }));
  const boxes = charts.map(() => $("#curves").appendChild(el("div", "")));
  charts.forEach(([text, curve, isGrpo], at) => {
    const trace = { ...curve, mode: curve.x.length < 15 ? "lines+markers" : "lines", line: { color: BLUE, width: 1.5 } };
    const layout = { title: { text, font: { size: 13 } }, height: 180, margin: { l: 45, r: 8, t: 30, b: 25 }, shapes: isGrpo ? marks : [] };
    Plotly.newPlot(boxes[at], [trace], layout, CONFIG);
  });
  $("#edits").textContent = [
    "By step.",
    data.edits.length ? `Dotted lines mark the reward edits, at step ${data.edits.join(", ")}.` : "",
    ...data.refused.map((edit) => `An edit was refused at step ${edit.step}: ${edit.reason.slice(0, 200)}`),
  ].join(" ");
}

function answerView(answer) {
  const facts = [answer.label, answer.correct ? "right" : "wrong", `answer ${answer.extracted ?? "none"}`, `${answer.tokens} tokens`];
  if (answer.stop_reason !== "stop") facts.push(answer.stop_reason === "length" ? "cut off" : "out of turns");
  if (answer.parts) {
    facts.push(answer.reward === null ? "left out" : `reward ${number(answer.reward)}`, `advantage ${number(answer.advantage)}`);
    facts.push(...Object.entries(answer.parts).map(([name, value]) => `${name} ${number(value)}`));
  }
  const view = el("div", answer.correct ? "answer right" : "answer", el("p", "meta", facts.filter(Boolean).join(" · ")));
  for (const turn of answer.turns ?? [{ text: answer.completion, calls: [] }]) {
    view.append(el("pre", "", turn.text));
    for (const call of turn.calls) {
      view.append(el("pre", "other", `${call.name}(${call.arguments}) → ${call.reply}\n${call.outcome}, step reward ${call.reward}`));
    }
    if (turn.feedback) view.append(el("pre", "other", turn.feedback));
  }
  for (const text of [answer.log, answer.reward_error]) if (text) view.append(el("pre", "log", text));
  return view;
}

function problemView(problem) {
  const answers = problem.rollouts ?? problem.answers;
  const marks = el("span", "marks", (problem.step ? `step ${problem.step} ` : "") + answers.map((a) => (a.correct ? "●" : "○")).join(""));
  const view = el("details", "", el("summary", "", marks, problem.question));
  const open = () => view.append(el("p", "meta", `truth ${problem.truth}`), ...answers.map(answerView));
  view.addEventListener("toggle", open, { once: true });
  return view;
}

function searchable(section, problems) {
  const list = section.querySelector(".list");
  const texts = (p) => [p.question, ...(p.rollouts ?? p.answers).flatMap((a) => [a.completion, a.log, a.reward_error])];
  function show(count) {
    const words = section.querySelector("input").value.toLowerCase();
    const found = problems().filter((problem) => texts(problem).some((text) => text?.toLowerCase().includes(words)));
    const more = el("button", "", "Show more");
    more.onclick = () => show(count + 4 * PAGE);
    const tally = el("p", "hint", `${Math.min(count, found.length)} of ${found.length} `, found.length > count ? more : null);
    list.replaceChildren(...found.slice(0, count).map(problemView), tally);
  }
  section.querySelector(".controls").addEventListener("input", () => show(PAGE));
  show(PAGE);
}

function showChanges() {
  const choice = $("#changes select");
  data.changes.forEach((change, at) => {
    const part = change.count > change.problems.length ? `, the first ${change.problems.length}` : "";
    choice.add(new Option(`${change.kind} against ${change.against} (${change.count}${part})`, at));
  });
  searchable($("#changes"), () => data.changes[choice.value].problems);
}

function showRollouts() {
  const filters = {
    "all groups": () => true,
    "with signal": (rollouts) => rollouts.some((r) => r.advantage),
    "without signal": (rollouts) => !rollouts.some((r) => r.advantage),
    "a wrong answer gained": (rollouts) => rollouts.some((r) => !r.correct && r.advantage > 0),
    "cut off": (rollouts) => rollouts.some((r) => r.stop_reason === "length"),
    "a reward failed": (rollouts) => rollouts.some((r) => r.reward_error),
    "with tool calls": (rollouts) => rollouts.some((r) => r.turns?.some((turn) => turn.calls.length)),
  };
  const [step, filter] = [$("#rollouts .step"), $("#rollouts .filter")];
  step.add(new Option("all steps", ""));
  new Set(data.groups.map((group) => group.step)).forEach((at) => step.add(new Option(`step ${at}`, at)));
  Object.keys(filters).forEach((name) => filter.add(new Option(name)));
  const shown = data.groups.reduce((sum, group) => sum + group.rollouts.length, 0);
  const sampled = ` These are the first groups of ${data.steps_shown} of the ${data.steps_total} steps, evenly spaced; the rest are in records/grpo/rollouts.`;
  $("#rollouts .hint").textContent =
    `${shown.toLocaleString("en")} of ${data.rollouts_total.toLocaleString("en")} rollouts, by group; ● is a right answer.` +
    (shown < data.rollouts_total ? sampled : "");
  searchable($("#rollouts"), () => data.groups.filter((g) => (!step.value || g.step === +step.value) && filters[filter.value](g.rollouts)));
}

if (data.arms.length) {
  showArms();
  showChanges();
} else {
  $("#arms").remove();
  $("#changes").remove();
}
showCurves();
showRollouts();
searchable($("#followed"), () => data.followed);
