// The theme, the search and the keyboard; and what each event goes to. The server renders the rest.
"use strict";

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

function search({ target }) {
  const listsTasks = new URL(target.form.action).pathname === location.pathname;
  if (listsTasks) changeQuery({ q: target.value, page: "" }, 0.15);
}

function onKey(event) {
  const { key, target } = event;
  if (key === "Escape" && target.id === "search") {
    event.preventDefault(); // or the browser would empty the box, over a list that stays filtered
    target.blur();
  }
  if (target.closest("input, select, dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "/") {
    event.preventDefault();
    $("#search").focus();
  } else if (key === "j" || key === "k") {
    const rows = [...document.querySelectorAll("tr[data-key], .track[data-key]")];
    const place = rows.findIndex((row) => row.contains(document.activeElement));
    rows[place + (key === "j" ? 1 : -1)]?.querySelector("a").focus();
  } else if (key === "ArrowLeft" || key === "ArrowRight") {
    const track = target.closest(".track")?.querySelector(".marks");
    if (track) pickNeighbour(track, key === "ArrowRight" ? 1 : -1);
  }
}

function onClick(event) {
  const track = event.target.closest(".marks");
  if (track) pickAtPointer(track, event);
  else if (event.target.dataset.action) press(event.target);
}

addEventListener("hashchange", signInFromLink);
addEventListener("DOMContentLoaded", () => {
  const isSigningIn = signInFromLink();
  if ($("#sign-in")) {
    $("#sign-in").onsubmit = ({ target }) => void signInAndReload(target.elements.token.value);
    return;
  }
  if (localStorage[SIGNING_OUT] && !isSigningIn) signOut();
  $("#theme").onclick = switchTheme;
  $("#sign-out").onclick = signOut;
  $("#search").oninput = search;
  $("#dismiss").onclick = () => {
    ignoreNextTap();
    $("#confirm").close();
  };
  $("main").onclick = onClick;
  $("#output")?.scrollTo(0, $(".live") ? $("#output").scrollHeight : 0);
  addEventListener("keydown", onKey);
  for (const kind of ["pointerdown", "pointerup", "pointercancel"]) {
    addEventListener(kind, () => (pointerIsDown = kind === "pointerdown"));
  }
  document.addEventListener("visibilitychange", refresh);
  refreshIn($("main").dataset.every);
});
