// Draws /v1/status. Names and IDs are other people's text: they only ever become text nodes.

const REFRESH_MS = 1500;
const HIDDEN_MS = 5000; // A hidden tab still shows its title.
const SILENCE_MS = 5000;
const TIMEOUT_MS = 15000;
const TYPING_MS = 150;
const FIRST_ROWS = 50;
const MOST_ROWS = 800; // More makes every refresh slow; the filter and the JSON reach the rest.
const FIRST_REMOVALS = 5;
const TONES = { stale: "bad", missing: "bad", mismatched: "warn", held: "warn", kept: "good" };
const KINDS = { token: "Consul token", check: "Consul check", nomad_service: "Nomad service", node: "Consul node" };
// A cure is in backticks. Other people's text is in double quotes, and nothing between those is offered as a command.
const COMMAND = /"[^]*"|`((?:'[^'\p{C}]*'|"'"|[^`'"\p{C}])+)`/gu;
const PROGRAMS = /^(consul|consul-reconciler|nomad|systemctl|journalctl|iptables|ip6tables|nft|docker) /;
const OWN_COMMANDS = /^(remove|restore|explain|sync) |^doctor$/;

const part = (id) => document.getElementById(id);
const filter = part("filter");
const drawn = new Map();
let limit = FIRST_ROWS;
let timer, typing, asking, lastAnswer, seesAgent;

function el(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.className = classes.join(" ");
  node.append(...children.filter(Boolean));
  return node;
}

// Only what changed is drawn again, so that a selection outlives a refresh. The focus goes to the button's successor.
function draw(id, data, build) {
  const text = JSON.stringify(data);
  if (drawn.get(id) === text) return;
  drawn.set(id, text);
  const section = part(id);
  const focused = [...section.querySelectorAll("button")].indexOf(document.activeElement);
  section.replaceChildren(...build(data).filter(Boolean));
  if (focused >= 0) (section.querySelectorAll("button")[focused] ?? section).focus({ preventScroll: true });
}

const number = (n) => n.toLocaleString("en");
const count = (n, one, many) => `${number(n)} ${n === 1 ? one : many}`;
// In UTC, like the times within the daemon's own sentences.
const date = (unix, format) => new Date(unix * 1000).toLocaleString("en", { hourCycle: "h23", timeZone: "UTC", ...format });
const clock = (unix) => date(unix, { hour: "2-digit", minute: "2-digit" });
const moment = (unix) => `${date(unix, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit" })} UTC`;
const badge = (text, tone = "") => el(`span.badge.${tone}`, text);
const button = (tag, onclick, ...children) => Object.assign(el(tag, ...children), { onclick });

function command(text) {
  const code = el("kbd", text);
  const copy = button("button.copy", async () => {
    getSelection().selectAllChildren(code);
    // Beyond loopback, a page without TLS has no clipboard API.
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false) || document.execCommand("copy");
    copy.textContent = copied ? "Copied" : "Selected";
  }, "Copy");
  copy.onblur = () => { copy.textContent = "Copy"; };
  copy.title = `Copy ${text}`;
  return el("span.command", code, copy);
}

const shellWord = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function withCommands(text, id) {
  const parts = [];
  let from = 0;
  for (const { 0: whole, 1: quoted, index } of text.matchAll(COMMAND)) {
    const own = quoted && OWN_COMMANDS.test(quoted);
    if (!own && !PROGRAMS.test(quoted ?? "")) continue;
    const line = id ? quoted.replace(/ ID$/, () => ` ${shellWord(id)}`) : quoted;
    parts.push(text.slice(from, index), command(own ? `consul-reconciler ${line}` : line));
    from = index + whole.length;
  }
  return [...parts, text.slice(from)];
}

function ago(seconds) {
  const [size, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit} ago`;
}

function headline({ health, counts, leftovers, leader, pause, other_namespaces, no_consul, scope }) {
  if (counts?.stale_passing) {
    return ["bad", count(counts.stale_passing, "stale entry still takes traffic", "stale entries still take traffic")];
  }
  if (health.status === "failing") return ["bad", no_consul ? "Cannot check Nomad" : "Cannot check Consul against Nomad"];
  if (health.standby) return ["", `Standby: ${leader ?? "another replica"} does the work`];
  if (counts?.missing) return ["bad", `${count(counts.missing, "service is", "services are")} missing from Consul`];
  if (leftovers.stale.nomad_service) {
    return ["bad", `${count(leftovers.stale.nomad_service, "stale service is", "stale services are")} still in Nomad's registry`];
  }
  if (counts?.no_traffic) return ["warn", `${count(counts.no_traffic, "service instance gets", "service instances get")} no traffic`];
  if (leftovers.mismatched) return ["warn", `${count(leftovers.mismatched, "instance", "instances")} in Nomad's registry cannot serve`];
  if (counts?.stale) return ["warn", `${count(counts.stale, "stale entry is", "stale entries are")} still in Consul`];
  if (counts?.unresolved) return ["warn", `${count(counts.unresolved, "service instance gets", "service instances get")} no traffic through DNS`];
  if (counts?.mismatched) return ["warn", count(counts.mismatched, "service differs from its job", "services differ from their jobs")];
  if (counts?.held) return ["warn", `${count(counts.held, "entry is", "entries are")} held for lack of proof`];
  if (pause) return ["warn", "Removals are paused"];
  const [kind, stale] = Object.entries(leftovers.stale)[0] ?? [];
  if (stale) return ["warn", `${count(stale, `stale ${KINDS[kind]} is`, `stale ${KINDS[kind]}s are`)} left over`];
  if (health.status === "degraded") return ["warn", "Something needs attention"];
  if (leftovers.held) return ["warn", `${count(leftovers.held, "leftover is", "leftovers are")} held for lack of proof`];
  if (other_namespaces) return ["warn", "Only the default namespace is checked; nothing there is stale"];
  if (no_consul) return ["good", scope === "cluster" ? "Nothing is stale in Nomad's registry" : "Running without Consul"];
  return ["good", "Nothing is stale or missing"];
}

const pauseNotice = (pause) => pause ? [
  el("p", el("b", "Removals are paused"), ...(pause.note ? [": ", el("q", pause.note)] : ["."])),
  el("p", "To resume: ", command(`consul kv delete ${pause.key}`)),
] : [];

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

function tiles({ counts, failing, words }) {
  const notes = {
    stale: counts?.stale ? `${number(counts.stale_passing)} taking traffic` : "proved gone, still in Consul",
    missing: "should be in Consul",
    mismatched: counts?.mismatched ? `${number(counts.no_traffic)} getting no traffic` : "no traffic, or unlike the job",
    held: counts?.held_back ? `${number(counts.held_back)} stale, and held back` : "in doubt, so left alone",
    kept: "live, or someone else's",
  };
  return Object.entries(notes).map(([state, note]) => {
    const word = `state:${state}`;
    const total = counts && counts[state] + (state === "held" ? counts.held_back : 0);
    const known = counts && (total || !failing); // A pass that could not read everything proves no zero.
    const toggle = () => search(filter.value.trim() === word ? "" : word);
    const children = [el("b", known ? number(total) : "–"), state, el("small", known ? note : "not known")];
    const tile = button(`button.card.${total ? TONES[state] : ""}`, toggle, ...children);
    tile.setAttribute("aria-pressed", words === word);
    return tile;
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
  [row.node, seesAgent && row.node_read && row.layers.length === 1 && el("small", `${row.layers[0]} only`)],
  [el("code", row.reason), el("small", ...withCommands(row.detail, row.id))],
];

function stateCell(row, text, tone) {
  const held = row.state === "stale" && row.verdict === "hold" && el("small", "removal held back");
  return [badge(text, tone), held, ["failed", "returned"].includes(row.outcome) && el("small", row.outcome)];
}

function findingCells(row) {
  if (row.state !== "stale") return [stateCell(row, row.state, TONES[row.state]), ...entryCells(row)];
  const unsure = !row.node_read || (row.passing && row.outcome === "failed");
  const text = unsure ? "stale, may take traffic" : row.passing ? "stale, takes traffic" : "stale";
  return [stateCell(row, text, unsure || row.passing ? "bad" : "warn"), ...entryCells(row)];
}

const leftoverCells = (row) => [
  [...stateCell(row, row.state, row.state === "kept" ? "" : "warn"), el("small", KINDS[row.kind])],
  ...entryCells(row),
];

const findings = (title, list, empty) => listing(title, list, ["State", "Service", "Node", "Why"], findingCells, empty);

function chart(hours) {
  const most = Math.max(...hours.map((hour) => hour.removed));
  const peak = hours.findLastIndex((hour) => hour.removed === most); // A narrow chart has room for one number.
  return el("div.chart", ...hours.map(({ time, removed }, index) => {
    const bar = el(removed ? "div.bar.some" : "div.bar");
    bar.style.height = `${(removed / most) * 3.4}rem`;
    const label = removed && el(index === peak ? "span.peak" : "span", removed.toLocaleString("en", { notation: "compact" }));
    const hour = el("div.hour", el("div.column", label, bar), el("div", index % 4 === 0 && clock(time)));
    hour.title = `${number(removed)} removed in the hour from ${clock(time)} UTC`;
    return hour;
  }));
}

function removals({ problem, hours, rows, most, filtered }) {
  if (problem) return [el("h2", "Removals"), el("p.note", problem)];
  const total = hours.reduce((sum, hour) => sum + hour.removed, 0);
  const cells = (row) => [
    [moment(row.time), row.outcome !== "removed" && el("div", badge(row.outcome ?? "not verified", "warn")), row.kind !== "service" && el("small", KINDS[row.kind])],
    ...entryCells(row),
  ];
  return [
    el("h2", `${count(total, "entry", "entries")} removed in 24 hours${filtered ? ", matching the filter" : ""}`),
    total && el("small", "By hour, in UTC"),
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

function show(status, words) {
  const { health, counts, pause, leftovers, declared, templates } = status;
  seesAgent = status.scope === "node";
  const passed = health.last_success ? `Last complete pass ${ago(status.time - health.last_success)}.` : "No complete pass yet.";
  const age = health.standby ? "The findings are on the leader's page." : passed;
  const dry = status.dry_run ? " Dry run: nothing is removed." : "";
  const causes = health.causes.filter((cause) => !(pause && cause.startsWith(`removals are paused by the key ${pause.key}`)));
  summarise(...headline(status), age + dry, [...causes, ...health.warnings]);
  draw("pause", pause, pauseNotice);
  draw("facts", facts(status), (all) => Object.entries(all).map(([name, value]) => value && el("li", `${name} `, el("b", value))));
  const failing = health.status === "failing";
  draw("counts", status.no_consul ? null : { counts, failing, words }, (data) => (data ? tiles(data) : []));

  const unknown = health.standby ? "A standby has none." : "Not known: the last pass could not read everything.";
  const none = status.no_consul ? "None." : "None. Use the filter to look up any entry.";
  const empty = health.standby || failing ? unknown : words ? "No entry matches." : none;
  const title = words ? "Matching entries" : "Entries that need a look";
  draw("findings", [title, status.findings, empty, limit], (data) => findings(...data));
  const others = status.no_consul ? "Nomad's registry" : "Nomad services, checks, nodes and tokens";
  draw("leftovers", [leftovers, empty, limit], () => listing(others, leftovers, ["State", "Name", "Node", "Why"], leftoverCells, empty));
  const most = limit === FIRST_ROWS ? FIRST_REMOVALS : limit;
  const filtered = words.split(/\s+/).some((word) => word && !/^state:/i.test(word));
  draw("removals", { ...status.removals, most, filtered }, removals);
  draw("declared", [declared, limit], () => findings("Declared services", declared));
  draw("templates", [templates, limit], () => listing("Templates", templates, ["State", "Destination", "Task", "Result"], templateCells));
  part("findings").hidden = status.no_consul;
  part("leftovers").hidden = !leftovers.total && !(status.no_consul && status.scope === "cluster");
  part("declared").hidden = !declared.total;
  part("templates").hidden = !templates.total;
  document.body.classList.remove("outdated");
  lastAnswer = Date.now();
}

function showOutdated(text, ...causes) {
  summarise("bad", text, lastAnswer ? `What is below was true ${ago((Date.now() - lastAnswer) / 1000)}.` : "", causes);
  draw("pause", null, pauseNotice);
  draw("facts", null, () => []);
  document.body.classList.add("outdated");
}

const query = (words = filter.value.trim()) => `${new URLSearchParams({ filter: words, limit })}`;
const ask = (words) => fetch(`v1/status?${query(words)}`, { signal: AbortSignal.timeout(TIMEOUT_MS), referrerPolicy: "no-referrer" });

// One request at a time, and typing never ends it: otherwise a daemon's silence would go unnoticed while someone types.
async function refresh() {
  if (asking) return;
  asking = true;
  clearTimeout(timer);
  const [asked, words] = [query(), filter.value.trim()];
  const noAnswer = () => showOutdated("The daemon does not answer");
  const silence = setTimeout(noAnswer, SILENCE_MS);
  try {
    let response = await ask(words);
    const tooLong = words !== "" && [400, 414].includes(response.status);
    part("too-long").hidden = !tooLong;
    if (tooLong) response = await ask("");
    if (response.ok) show(await response.json(), tooLong ? "" : words);
    else showOutdated("The daemon refused the request", (await response.text()).slice(0, 300));
  } catch {
    noAnswer();
  }
  clearTimeout(silence);
  asking = false;
  timer = setTimeout(refresh, document.hidden ? HIDDEN_MS : asked === query() ? REFRESH_MS : TYPING_MS);
}

function search(text) {
  if (filter.value !== text) filter.value = text;
  history.replaceState(null, "", text ? `?${new URLSearchParams({ filter: text })}` : location.pathname);
  limit = FIRST_ROWS;
  clearTimeout(typing);
  typing = setTimeout(refresh, TYPING_MS);
}

filter.value = new URLSearchParams(location.search).get("filter") ?? "";
filter.addEventListener("input", () => search(filter.value));
document.addEventListener("visibilitychange", () => document.hidden || refresh());
document.addEventListener("freeze", () => showOutdated("Not updated: the browser has put this tab to sleep"));
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === filter) return;
  event.preventDefault();
  filter.focus();
});
refresh();
