// The buttons. Each says what it will do, acts once, and says what it did.
"use strict";

const ACTIONS = {
  run: { verb: "Run", pending: "Starting…" },
  kill: { verb: "Kill", pending: "Killing…" },
  pause: {
    verb: "Pause",
    pending: "Pausing…",
    consequence: "Slots are skipped meanwhile, and entries and queued steps wait. Runs that are under way go on.",
  },
  resume: { verb: "Resume", pending: "Resuming…" },
  "entries/cancel": {
    verb: "Cancel the entry",
    pending: "Cancelling…",
    consequence: "Its future slots and any waiting retry are removed. An attempt that has begun goes on.",
  },
};
const DOUBLE_TAP_MS = 450;
const NO_ANSWER = "The daemon did not answer, so this may or may not have been done.";
const sentence = (text) => text[0].toUpperCase() + text.slice(1);
let toastTimer;
let inDialog;

function toast(text, bad = false) {
  Object.assign($("#toast"), { textContent: text, className: bad ? "bad" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").textContent = ""), bad ? 12000 : 5000);
}

// The second tap of a double tap must not land on what the first has just put there.
let tapTimer;

function ignoreNextTap() {
  root.classList.add("ignoring-taps");
  clearTimeout(tapTimer);
  tapTimer = setTimeout(() => root.classList.remove("ignoring-taps"), DOUBLE_TAP_MS);
}

async function press(button) {
  if (button.ariaBusy) return;
  const asked = { ...button.dataset, body: JSON.parse(button.dataset.body) };
  if (asked.question || !localStorage[TOKEN]) return openDialog(asked);
  button.ariaBusy = "true";
  toast(ACTIONS[asked.action].pending);
  const refusal = await perform(asked.action, asked.body);
  button.ariaBusy = null;
  ignoreNextTap();
  if (!localStorage[TOKEN]) openDialog(asked);
  else if (refusal) toast(refusal, true);
}

function openDialog(asked) {
  const { action, body, question, slot } = (inDialog = asked);
  const { verb, consequence } = ACTIONS[action];
  const form = $("#confirm form");
  form.reset();
  $("#question").textContent = question || `${verb} ${body.task === "*" ? "every task" : body.task}?`;
  $("#consequence").textContent = consequence ?? (action === "resume" ? "" : "Checking what this will do…");
  $("#refusal").textContent = "";
  $("#slot").textContent = asked.slotText;
  $("#zone").textContent = asked.zone;
  $("#confirm .primary").textContent = verb;
  showFields({ pause: action === "pause", slot, token: !localStorage[TOKEN] });
  form.onsubmit = (event) => {
    event.preventDefault();
    submit(asked, form);
  };
  ignoreNextTap();
  $("#confirm").showModal();
  if (action === "run" || action === "kill") preview(asked);
}

function showFields(wanted) {
  for (const [part, shown] of Object.entries(wanted)) $(`[data-part=${part}]`).disabled = !shown;
}

// Again and again while the dialog is open, since runs come and go.
async function preview(asked) {
  if (asked !== inDialog || !$("#confirm").open) return;
  const url = new URL("api/preview", base);
  const slot = $("#confirm [name=for]").checked && asked.slot;
  url.search = new URLSearchParams({ action: asked.action, target: asked.body.run ?? asked.body.task, for: slot || "" });
  const answer = await fetch(url).then((response) => response.json()).catch(() => ({}));
  const text = answer.text || sentence(answer.error ?? "what this will do cannot be told just now");
  if (asked === inDialog && !$("#confirm .primary").ariaBusy) $("#consequence").textContent = text;
  setTimeout(preview, 700, asked);
}

// The dialog stays open until the daemon has answered, so a mistake can be corrected in it.
async function submit({ action, body, slot, entryKey }, form) {
  const button = $("#confirm .primary");
  if (button.ariaBusy) return;
  const { token, for: sameSlot, ...fields } = Object.fromEntries(new FormData(form));
  Object.assign(button, { ariaBusy: "true", textContent: ACTIONS[action].pending });
  const all = { ...body, ...fields, ...(sameSlot && { for: slot, key: entryKey }) };
  const refusal = (token && (await signIn(token))) || (await perform(action, all));
  Object.assign(button, { ariaBusy: null, textContent: ACTIONS[action].verb });
  ignoreNextTap();
  if (!refusal) return $("#confirm").close();
  showFields({ token: !localStorage[TOKEN] });
  if ($("#confirm").open) $("#refusal").textContent = refusal;
  else toast(refusal, true);
}

// Returns why it was not done, or nothing.
async function perform(action, body) {
  let answer;
  try {
    const response = await post(`api/${action}`, body);
    if (response.status === 401) delete localStorage[TOKEN];
    answer = await response.json();
    if (response.status === 401) return "Nothing was done: the token has changed.";
    if (!response.ok) return sentence(answer.error);
  } catch {
    return NO_ANSWER;
  }
  if (action === "run") return location.assign(new URL(`runs/${answer.id}`, base));
  if (answer.cancelled && $("#arguments")) return location.assign(new URL("entries", base)); // its page is gone
  await refresh();
  toast(answer.message ?? (answer.runs ? killed(answer.runs) : cancelled(answer)));
}

function killed(runs) {
  const left = runs.filter((run) => run.outcome === "running").length;
  if (left) return `${left} of ${runs.length} still running; look again in a moment`;
  if (runs.some((run) => "slots" in run)) return "The backfill has ended";
  return runs.length === 1 ? `Run ${runs[0].id} has stopped` : `${runs.length} runs have stopped`;
}

function cancelled(answer) {
  return answer.cancelled ? "The entry is cancelled" : "No run of it was to come any more";
}
