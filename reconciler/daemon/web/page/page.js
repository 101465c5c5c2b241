// Draws /v1/status. Names and IDs are other people's text: they only ever become text nodes.

const REFRESH_MS = 3000;
const TIMEOUT_MS = 15000;
const TYPING_MS = 150;
const FIRST_ROWS = 50;
const MOST_ROWS = 800; // More makes every refresh slow; the filter and the JSON reach the rest.
const FIRST_REMOVALS = 5;
const TONES = { stale: "bad", missing: "bad", held: "warn", kept: "good" };

const part = (id) => document.getElementById(id);
const filter = part("filter");
const drawn = new Map();
let limit = FIRST_ROWS;
let timer, request, lastAnswer, seesAgent;

function el(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.className = classes.join(" ");
  node.append(...children.filter(Boolean));
  return node;
}

// Only what changed is drawn again, so that a selection or the focus outlives a refresh.
function draw(id, data, build) {
  const text = JSON.stringify(data);
  if (drawn.get(id) === text) return;
  drawn.set(id, text);
  part(id).replaceChildren(...build(data).filter(Boolean));
}

const number = (n) => n.toLocaleString("en");
const count = (n, one, many) => `${number(n)} ${n === 1 ? one : many}`;
const date = (unix, format) => new Date(unix * 1000).toLocaleString([], { hourCycle: "h23", ...format });
const clock = (unix) => date(unix, { timeStyle: "short" });
const moment = (unix) => date(unix, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit" });
const badge = (text, tone = "") => el(`span.badge.${tone}`, text);
const button = (tag, onclick, ...children) => Object.assign(el(tag, ...children), { onclick });

function ago(seconds) {
  const [size, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit} ago`;
}

function headline({ health, counts, leader, other_namespaces }) {
  if (counts?.stale_passing) {
    return ["bad", count(counts.stale_passing, "stale entry still takes traffic", "stale entries still take traffic")];
  }
  if (health.status === "failing") return ["bad", "Cannot tell whether Consul is true"];
  if (health.standby) return ["", `Standby: ${leader ?? "another replica"} does the work`];
  if (counts?.missing) return ["bad", `${count(counts.missing, "service is", "services are")} missing from Consul`];
  if (counts?.stale) return ["warn", `${count(counts.stale, "stale entry is", "stale entries are")} still in Consul`];
  if (counts?.held) return ["warn", `${count(counts.held, "entry is", "entries are")} held for lack of proof`];
  if (health.status === "degraded") return ["warn", "Something needs attention"];
  if (other_namespaces) return ["warn", "Only the default namespace is checked; nothing there is stale"];
  return ["good", counts ? "Nothing is stale or missing" : "Running without Consul"];
}

function summarise(tone, text, age, causes) {
  part("summary").className = `card ${tone}`;
  draw("headline", text, () => [text]);
  document.title = `${text} · consul-reconciler`;
  part("age").textContent = age;
  draw("causes", causes, () => causes.map((cause) => el("li", cause)));
}

function facts(status) {
  const { health, scope, datacenter, node, release } = status;
  const leader = status.leader && (health.standby ? status.leader : "this replica");
  return { health: health.status, mode: status.dry_run && "dry run", scope, datacenter, node, leader, version: release };
}

function tiles(counts) {
  const notes = {
    stale: counts?.stale ? `${number(counts.stale_passing)} taking traffic` : "proved gone, still in Consul",
    missing: "should be in Consul",
    held: "in doubt, so left alone",
    kept: "live, or someone else's",
  };
  return Object.entries(notes).map(([state, note]) => {
    const tag = `button.card.${counts?.[state] ? TONES[state] : ""}`;
    const toggle = () => search(filter.value === state ? "" : state);
    return button(tag, toggle, el("b", counts ? number(counts[state]) : "–"), state, el("small", note));
  });
}

function table(headings, rows, cells) {
  const line = (tag, values) => el("tr", ...values.map((value) => el(tag, ...[value].flat())));
  return rows.length && el("table", el("thead", line("th", headings)), el("tbody", ...rows.map((row) => line("td", cells(row)))));
}

function more(text, otherwise) {
  const grow = () => { limit *= 4; refresh(); };
  return el("p.note", `${text} `, limit < MOST_ROWS ? button("button", grow, "Show more") : otherwise);
}

function listing(title, { total, rows }, headings, cells, empty) {
  const rest = total > rows.length && more(`${number(rows.length)} of ${number(total)}.`, "Use the filter for the rest.");
  return [el("h2", title), table(headings, rows, cells) || el("p.note", empty), rest];
}

const entryCells = (row) => [
  [el("b", row.service), el("small", el("code", row.id))],
  [row.node, seesAgent && row.layers?.length === 1 && el("small", `${row.layers[0]} only`)],
  [el("code", row.reason), el("small", row.detail)],
];

function findingCells(row) {
  const routed = row.state === "stale" && row.passing;
  const tone = row.state === "stale" && !routed ? "warn" : TONES[row.state];
  const outcome = ["failed", "returned"].includes(row.outcome) && el("small", row.outcome);
  return [[badge(routed ? "stale, takes traffic" : row.state, tone), outcome], ...entryCells(row)];
}

const findings = (title, list, empty) => listing(title, list, ["State", "Service", "Node", "Why"], findingCells, empty);

function chart(hours) {
  const most = Math.max(...hours.map((hour) => hour.removed));
  return el("div.chart", ...hours.map(({ time, removed }, index) => {
    const bar = el(removed ? "div.bar.some" : "div.bar");
    bar.style.height = `${(removed / most) * 3.4}rem`;
    const label = removed && removed.toLocaleString("en", { notation: "compact" });
    const hour = el("div.hour", el("div.column", label, bar), el("div", index % 4 === 0 && clock(time)));
    hour.title = `${number(removed)} removed in the hour from ${clock(time)}`;
    return hour;
  }));
}

function removals({ problem, hours, rows, most, filtered }) {
  if (problem) return [el("h2", "Removals"), el("p.note", problem)];
  const total = hours.reduce((sum, hour) => sum + hour.removed, 0);
  const cells = (row) => [
    [moment(row.time), row.outcome !== "removed" && el("div", badge(row.outcome ?? "not verified", "warn"))],
    ...entryCells(row),
  ];
  return [
    el("h2", `${count(total, "entry", "entries")} removed in 24 hours${filtered ? ", matching the filter" : ""}`),
    total && chart(hours),
    table(["When", "Service", "Node", "Why"], rows.slice(0, most), cells),
    Math.max(total, rows.length) > most && more(`The latest ${number(most)}.`, "The history command lists them all."),
  ];
}

const templateCells = (row) => [
  row.error ? badge("failing", "bad") : row.last_render ? badge("rendered", "good") : badge("waiting"),
  el("code", row.destination),
  `${row.job} / ${row.task}`,
  [row.last_render ? `Rendered ${moment(row.last_render)}` : "Not rendered yet", row.error && el("small", row.error)],
];

function show(status, filtered) {
  const { health, counts, declared, templates } = status;
  seesAgent = status.scope === "node";
  const passed = health.last_success ? `Last complete pass ${ago(status.time - health.last_success)}.` : "No complete pass yet.";
  const age = health.standby ? "The findings are on the leader's page." : passed;
  const dry = status.dry_run ? " Dry run: nothing is removed." : "";
  summarise(...headline(status), age + dry, [...health.causes, ...health.warnings]);
  draw("facts", facts(status), (all) => Object.entries(all).map(([name, value]) => value && el("li", `${name} `, el("b", value))));
  draw("counts", counts, tiles);

  const blind = !counts || health.status === "failing";
  const unknown = health.standby ? "A standby has none." : "Not known: Consul has not been read in full.";
  const empty = blind ? unknown : filtered ? "No entry matches." : "None. Use the filter to look up any entry.";
  const title = filtered ? "Matching entries" : "Entries that need a look";
  draw("findings", [title, status.findings, empty, limit], (data) => findings(...data));
  const most = limit === FIRST_ROWS ? FIRST_REMOVALS : limit;
  draw("removals", { ...status.removals, most, filtered }, removals);
  draw("declared", declared, () => findings("Declared services", declared));
  draw("templates", templates, () => listing("Templates", templates, ["State", "Destination", "Task", "Result"], templateCells));
  part("declared").hidden = !declared.total;
  part("templates").hidden = !templates.total;
}

async function refresh() {
  clearTimeout(timer);
  request?.abort();
  const mine = (request = new AbortController());
  const deadline = setTimeout(() => mine.abort(), TIMEOUT_MS);
  const words = filter.value.trim();
  let refusal;
  try {
    const response = await fetch(`v1/status?${new URLSearchParams({ filter: words, limit })}`, { signal: mine.signal });
    if (response.ok) {
      show(await response.json(), Boolean(words));
      lastAnswer = Date.now();
    } else {
      refusal = ["The daemon refused the request", (await response.text()).slice(0, 300)];
    }
  } catch {
    refusal = ["The daemon does not answer"];
  }
  clearTimeout(deadline);
  if (request !== mine) return;
  document.body.classList.toggle("outdated", Boolean(refusal));
  if (refusal) {
    const age = lastAnswer ? `What is below was true ${ago((Date.now() - lastAnswer) / 1000)}.` : "";
    summarise("bad", refusal[0], age, refusal.slice(1));
    draw("facts", null, () => []);
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function search(text) {
  if (filter.value !== text) filter.value = text;
  history.replaceState(null, "", text ? `?${new URLSearchParams({ filter: text })}` : location.pathname);
  limit = FIRST_ROWS;
  clearTimeout(timer);
  timer = setTimeout(refresh, TYPING_MS);
}

filter.value = new URLSearchParams(location.search).get("filter") ?? "";
filter.addEventListener("input", () => search(filter.value));
document.addEventListener("visibilitychange", () => document.hidden || refresh());
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === filter) return;
  event.preventDefault();
  filter.focus();
});
refresh();
