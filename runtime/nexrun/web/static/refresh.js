// Keeping the page fresh. Only what differs is changed, so focus, selection and scrolling survive.
"use strict";

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
const READERS_OWN = ["open", "aria-busy"]; // attributes that the server knows nothing of
let pointerIsDown = false;

function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return;
  }
  if (old.id === "output") return showOutput(old, fresh);
  morphElement(old, fresh);
}

function morphElement(old, fresh) {
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name) && !READERS_OWN.includes(name)) old.removeAttribute(name);
  }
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

// Long output loses its middle as it grows, which would move the text under a reader's eyes.
function showOutput(output, fresh) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(output, true);
  const isAtTheEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 30;
  const isBeingRead = pointerIsDown || isSelected || !isAtTheEnd;
  root.classList.toggle("output-behind", isBeingRead);
  if (isBeingRead) return;
  morphElement(output, fresh);
  output.scrollTop = output.scrollHeight;
}

function show(page) {
  const focused = document.activeElement;
  document.title = page.title;
  morph($("main"), page.querySelector("main"));
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // its row moved
}

let timer;
let latest = 0;

async function refresh() {
  const turn = ++latest;
  clearTimeout(timer);
  if (document.hidden || localStorage[SIGNING_OUT]) return;
  let page = null;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(20000) });
    if (response.status === 401) return location.reload();
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    // The banner says so.
  }
  if (turn !== latest || localStorage[SIGNING_OUT]) return;
  const answered = Boolean(page?.querySelector("main[data-every]"));
  if (answered) show(page);
  else $("#offline").textContent = `The daemon does not answer. This page is from ${$("main").dataset.asOf}.`;
  $("#offline").hidden = answered;
  refreshIn($("main").dataset.every);
}

function refreshIn(seconds) {
  clearTimeout(timer);
  timer = setTimeout(refresh, seconds * 1000);
}

// Show this page with other parameters, in place. An empty one is left out.
function changeQuery(changes, seconds = 0) {
  const url = new URL(location);
  for (const [name, value] of Object.entries(changes)) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  history.replaceState(null, "", url);
  latest++;
  refreshIn(seconds);
}
