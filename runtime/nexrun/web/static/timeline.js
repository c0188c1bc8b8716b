// Picking a place on a track, by pointer or by arrow key. The server lists what lies near it.
"use strict";

function pick(track, percent, withinPercent) {
  const { start, span } = $(".timeline").dataset;
  changeQuery({
    pick: track.closest("[data-key]").dataset.key,
    time: Math.round(Number(start) + (span * percent) / 100),
    within: Math.ceil((span * withinPercent) / 100),
  });
}

function pickAtPointer(track, event) {
  const { left, width } = track.getBoundingClientRect();
  const pixels = event.pointerType === "touch" ? 10 : 4;
  pick(track, ((event.clientX - left) * 100) / width, (pixels * 100) / width);
}

// To the next mark in that direction: beyond those that the last pick listed, or else from now.
function pickNeighbour(track, direction) {
  const xs = (selector) => {
    const shapes = [...track.querySelectorAll(selector)].map((path) => path.getAttribute("d"));
    return [...shapes.join("").matchAll(/M([\d.]+)/g)].map(([, x]) => Number(x));
  };
  const from = xs(".picked")[0] ?? xs(".now")[0] ?? 50;
  const within = xs(".picked").length && new URL(location).searchParams.get("within");
  const listed = (within * 100) / $(".timeline").dataset.span;
  const ahead = xs(".mark").filter((x) => (x - from) * direction > listed);
  if (ahead.length) pick(track, direction > 0 ? Math.min(...ahead) : Math.max(...ahead), 0.1);
}
