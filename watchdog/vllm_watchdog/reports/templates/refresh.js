// Asks for the page every few seconds, and says why when it gets none. A hidden tab asks only for its title.

const WARNINGS = {
  silent: "No answer from the watchdog",
  "signed-out": "Sign in again",
  refused: "The watchdog refuses the page",
};
let timer;
let latest;

async function refresh() {
  clearTimeout(timer);
  const turn = (latest = {});
  const news = await ask(document.hidden).catch(() => ({warning: "silent"}));
  if (turn !== latest) return;
  timer = setTimeout(refresh, 5000);
  document.title = WARNINGS[news.warning] ?? news.title;
  if (!news.warning && !news.main) return; // a warning stays until what it covers is replaced
  for (const name in WARNINGS) document.getElementById(name).hidden = name !== news.warning;
  document.getElementById("refusal").textContent = news.detail ?? "";
  document.getElementById("stale").hidden = !news.warning;
  if (!news.main) return;
  const shown = document.querySelector("main");
  if (news.main.dataset.edition === shown.dataset.edition) merge(shown, news.main);
  else location.reload(); // the watchdog was upgraded, and its page needs another style or script
}

async function ask(isTitleEnough) {
  // Without the credentials that the address may hold: fetch refuses those.
  const answer = await fetch(location.origin + location.pathname, {
    headers: {"X-Page-Refresh": isTitleEnough ? "title" : "all"},
    cache: "no-store",
    redirect: "manual", // the watchdog never redirects this, but a proxy whose session has ended does
    signal: AbortSignal.timeout(15000),
  });
  if (answer.status === 401 || answer.type === "opaqueredirect") return {warning: "signed-out"};
  const text = await answer.text();
  if (answer.headers.get("Content-Type") === "application/json") {
    const {title, detail} = JSON.parse(text);
    return answer.ok && title ? {title} : {warning: detail ? "refused" : "silent", detail};
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  const main = page.querySelector("main[data-edition]");
  return main ? {title: page.title, main} : {warning: "silent"};
}

timer = setTimeout(refresh, 5000);
document.addEventListener("visibilitychange", refresh);
document.addEventListener("selectionchange", () => {
  if (getSelection().isCollapsed && document.querySelector(".held")) refresh();
});
