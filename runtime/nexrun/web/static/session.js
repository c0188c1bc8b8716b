// Signing in and out. The cookie only reads; actions carry the token, which this browser keeps.
"use strict";

const $ = (selector) => document.querySelector(selector);
const root = document.documentElement;
const base = new URL(root.dataset.root, location);

// Several daemons may stand behind one proxy, each under a path of its own.
const TOKEN = base.pathname === "/" ? "token" : `token ${base.pathname}`;
const SIGNING_OUT = `signing out ${base.pathname}`;

async function post(path, body = {}, token = localStorage[TOKEN]) {
  const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
  const signal = AbortSignal.timeout(30000);
  return fetch(new URL(path, base), { method: "POST", headers, body: JSON.stringify(body), signal });
}

// Returns why it failed, or nothing.
async function signIn(linkOrToken) {
  const [, inLink] = linkOrToken.trim().split("#token=");
  try {
    const token = inLink ? decodeURIComponent(inLink) : linkOrToken.trim();
    if (!/^[ -~]+$/.test(token) || !(await post("sign-in", {}, token)).ok) return "That is not the token.";
    localStorage[TOKEN] = token;
    delete localStorage[SIGNING_OUT];
  } catch (error) {
    return error instanceof URIError ? "That is not the token." : "The daemon does not answer.";
  }
}

async function signInAndReload(linkOrToken) {
  const refusal = await signIn(linkOrToken);
  if (!refusal) location.reload();
  else if ($("#sign-in")) $("#refusal").textContent = refusal;
  else toast(refusal, true);
}

// Returns whether the address had a token.
function signInFromLink() {
  const fragment = location.hash;
  if (!fragment.startsWith("#token=")) return false;
  history.replaceState(null, "", location.pathname + location.search);
  signInAndReload(fragment);
  return true;
}

// Only the daemon can take its cookie back. Until it answers, the page is hidden and keeps trying.
async function signOut() {
  delete localStorage[TOKEN];
  localStorage[SIGNING_OUT] = "yes";
  $("main").hidden = true;
  if ((await post("sign-out").catch(() => null))?.ok) {
    delete localStorage[SIGNING_OUT];
    return location.reload();
  }
  $("#offline").textContent =
    "The daemon does not answer. This browser can no longer change anything, and is signed out as soon as the daemon is back.";
  $("#offline").hidden = false;
  setTimeout(() => localStorage[SIGNING_OUT] && signOut(), 1000);
}
