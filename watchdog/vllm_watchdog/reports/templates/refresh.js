// Swaps in a new copy of the page, keeping what the reader has opened or selected.
async function refresh() {
  if (document.hidden) return;
  const stale = document.getElementById("stale");
  let fresh;
  try {
    // Without the credentials that the address may hold: fetch refuses those.
    const address = location.origin + location.pathname;
    const answer = await fetch(address, {cache: "no-store", signal: AbortSignal.timeout(15000)});
    fresh = answer.ok && new DOMParser().parseFromString(await answer.text(), "text/html");
  } catch {}
  const main = fresh && fresh.querySelector("main");
  stale.hidden = Boolean(main);
  if (!main) {
    document.title = "No answer from the watchdog";
    return;
  }
  const shown = document.querySelector("main");
  document.title = fresh.title;
  if (!getSelection().isCollapsed && main.className === shown.className) return;
  for (const opened of shown.querySelectorAll("details[open]")) {
    fresh.getElementById(opened.id)?.setAttribute("open", "");
  }
  shown.replaceWith(main);
}

async function keepRefreshing() {
  await refresh();
  setTimeout(keepRefreshing, 5000);
}

setTimeout(keepRefreshing, 5000);
document.addEventListener("visibilitychange", refresh);
