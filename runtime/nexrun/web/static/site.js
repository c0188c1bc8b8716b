// Signs in, refreshes the page, and works its buttons. The server renders everything that is shown.
"use strict";

const $ = (selector) => document.querySelector(selector);
const root = document.documentElement;

// Before the first paint, so that the page does not flash in the other theme.
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  root.dataset.theme = theme;
  if (theme === system) {
    delete root.dataset.theme;
    delete localStorage.theme;
  } else localStorage.theme = theme;
}

// Signing in. The cookie only reads; actions carry the token, which is kept for this origin alone.

function post(path, body = {}, token = localStorage.token) {
  const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
  return fetch(path, { method: "POST", headers, body: JSON.stringify(body) });
}

async function signIn(linkOrToken) {
  const token = linkOrToken.split("token=").pop().trim();
  const response = await post("/sign-in", {}, encodeURIComponent(token)).catch(() => null);
  if (response?.ok) {
    localStorage.token = token;
    location.reload();
  } else if ($("#refusal")) {
    $("#refusal").textContent = response ? "That is not the token." : "The daemon does not answer.";
  }
}

function signInFromLink() {
  const fragment = location.hash;
  if (!fragment.startsWith("#token=")) return;
  history.replaceState(null, "", location.pathname + location.search);
  signIn(fragment);
}

async function signOut() {
  delete localStorage.token;
  await post("/sign-out");
  location.reload();
}

// Staying fresh. Only what differs is changed, so focus, selection and scrolling survive.

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return;
  }
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const spare = Map.groupBy(old.childNodes, keyOf);
  const pairs = [...fresh.childNodes].map((child) => [spare.get(keyOf(child))?.shift(), child]);
  for (const node of [...spare.values()].flat()) node.remove();
  pairs.forEach(([kept, child], place) => {
    const [node, there] = [kept ?? child, old.childNodes[place] ?? null];
    if (node !== there) old.insertBefore(node, there);
    if (kept) morph(kept, child);
  });
}

function show(page) {
  const [output, focused] = [$("#output"), document.activeElement];
  const following = output && output.scrollHeight - output.scrollTop - output.clientHeight < 30;
  document.title = page.title;
  morph($("main"), page.querySelector("main"));
  if (following) output.scrollTop = output.scrollHeight;
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // its row moved
}

let timer;
let latest = 0;

async function refresh() {
  const turn = ++latest;
  clearTimeout(timer);
  if (document.hidden) return;
  let page = null;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(20000) });
    if (response.status === 401) return location.reload();
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    // The banner says so.
  }
  if (turn !== latest) return;
  $("#offline").hidden = Boolean(page?.querySelector("main[data-every]"));
  if ($("#offline").hidden) show(page);
  refreshIn($("main").dataset.every);
}

function refreshIn(seconds) {
  clearTimeout(timer);
  timer = setTimeout(refresh, seconds * 1000);
}

function search({ target }) {
  if (target.form.getAttribute("action") !== location.pathname) return;
  const url = new URL(location);
  url.searchParams.set("q", target.value);
  url.searchParams.delete("page");
  history.replaceState(null, "", url);
  latest++;
  refreshIn(0.15);
}

// Orders

let toastTimer;

function toast(text, bad = false) {
  Object.assign($("#toast"), { textContent: text, className: bad ? "bad" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").textContent = ""), bad ? 12000 : 5000);
}

// The dialog's fields, or null if it was dismissed.
function confirmed({ action, task, run, slot }) {
  const [dialog, form] = [$("#confirm"), $("#confirm form")];
  const verb = action[0].toUpperCase() + action.slice(1);
  const whom = task === "*" ? "every task" : run ? `run ${run} of ${task}` : task;
  form.reset();
  $("#question").textContent = `${verb} ${whom}${action === "run" ? " now" : ""}?`;
  $("#confirm .primary").textContent = verb;
  $("#confirm [type=checkbox]").value = slot;
  for (const fields of form.querySelectorAll("fieldset")) {
    fields.disabled = fields.dataset.action !== action || (action === "run" && !slot);
  }
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? Object.fromEntries(new FormData(form)) : null);
  });
}

async function perform(asked) {
  const { action, task, run } = asked;
  const fields = action === "resume" ? {} : await confirmed(asked);
  if (!fields) return;
  try {
    if (action === "kill") toast("Killing…");
    const response = await post(`/api/${action}`, { ...(run ? { run } : { task }), ...fields });
    if (response.status === 401) return signOut();
    const answer = await response.json();
    if (!response.ok) toast(answer.error, true);
    else if (action === "run") return location.assign(`/runs/${answer.id}`);
    else if (action === "kill") toast(killed(answer.runs));
    else toast(answer.message);
  } catch {
    toast("The daemon did not answer, so this may or may not have been done.", true);
  }
  refresh();
}

function killed(runs) {
  const left = runs.filter((run) => run.outcome === "running").length;
  if (left) return `${left} of ${runs.length} still running; look again in a moment`;
  return runs.length === 1 ? `Run ${runs[0].id} has stopped` : `${runs.length} runs have stopped`;
}

// The keyboard

function press(event) {
  const busy = event.target.closest("input, select, dialog");
  if (event.key === "Escape" && event.target.id === "search") event.target.blur();
  if (busy || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") {
    event.preventDefault();
    $("#search").focus();
  } else if (event.key === "j" || event.key === "k") {
    const rows = [...document.querySelectorAll("tr[data-key], .track[data-key]")];
    const place = rows.findIndex((row) => row.contains(document.activeElement));
    rows[place + (event.key === "j" ? 1 : -1)]?.querySelector("a").focus();
  }
}

addEventListener("hashchange", signInFromLink);
addEventListener("DOMContentLoaded", () => {
  signInFromLink();
  if ($("#sign-in")) {
    $("#sign-in").onsubmit = ({ target }) => signIn(target.elements.token.value);
    return;
  }
  $("#theme").onclick = switchTheme;
  $("#sign-out").onclick = signOut;
  $("#search").oninput = search;
  $("main").onclick = ({ target }) => target.dataset.action && perform({ ...target.dataset });
  $("#output")?.scrollTo(0, $(".live") ? $("#output").scrollHeight : 0);
  addEventListener("keydown", press);
  document.addEventListener("visibilitychange", refresh);
  refreshIn($("main").dataset.every);
});
