// Forms that act without leaving the page, notices, the menu and a shortcut.
import { SCRIPTED, refresh } from "./live.js";

const NOTICE_MS = 6000;
const notices = document.getElementById("notice");
const sending = new WeakSet();

function tell({ notice, ok }) {
  const line = Object.assign(document.createElement("p"), { className: ok ? "good" : "bad" });
  line.textContent = notice;
  notices.replaceChildren(line);
  fade(line);
}

function fade(line) {
  if (line?.className === "good") setTimeout(() => line.remove(), NOTICE_MS);
}

async function send(form) {
  try {
    const body = new URLSearchParams(new FormData(form));
    const response = await fetch(form.action, { method: "POST", headers: SCRIPTED, body });
    if (response.status !== 401) return await response.json();
    return { notice: "Your session has ended, so nothing was done. Sign in again." };
  } catch {
    return { notice: "The console did not answer. Check whether it was done before you repeat it." };
  }
}

async function copy(field) {
  field.select();
  try {
    await navigator.clipboard.writeText(field.value);
    tell({ notice: "Copied.", ok: true });
  } catch {
    tell({ notice: "The browser does not let this page copy. It is selected: copy it yourself." });
  }
}

addEventListener("submit", async (event) => {
  const form = event.target;
  if (sending.has(form) || (form.dataset.confirm && !confirm(form.dataset.confirm))) {
    event.preventDefault();
  } else if ("stays" in form.dataset) {
    event.preventDefault();
    sending.add(form);
    tell(await send(form));
    await refresh(true);
    sending.delete(form);
  }
});

addEventListener("click", ({ target }) => {
  if (target.matches("[data-menu]")) {
    target.setAttribute("aria-expanded", target.getAttribute("aria-expanded") === "false");
  }
  if (target.matches("[data-select]")) target.select();
  if (target.matches("[data-copy]")) copy(document.getElementById(target.dataset.copy));
  if (notices.contains(target)) notices.replaceChildren();
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape") notices.replaceChildren();
  const find = document.getElementById("find");
  if (find && event.key === "/" && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    find.focus();
  }
});

fade(notices.firstElementChild);

// A reload would send the form again, and a second rotation ends the secret that is still in use.
const answered = document.querySelector("[data-reloads-as]");
if (answered) history.replaceState(null, "", answered.dataset.reloadsAs);
