// Not a module: it must run before the first paint.
{
  const root = document.documentElement;
  root.dataset.theme =
    localStorage.getItem("tidings-theme") ??
    (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  addEventListener("click", ({ target }) => {
    if (!target.closest("[data-theme-switch]")) return;
    root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark";
    localStorage.setItem("tidings-theme", root.dataset.theme);
  });
}
