// Joins the views to the page.

function start() {
  const part = (id) => document.getElementById(id);
  const data = JSON.parse(part("data").textContent);
  const choose = graphView(part("rows"), data, (op) => showOp(part("inspector"), data, op));

  function goTo(number) {
    choose(number).focus({ preventScroll: true });
    part("graph").scrollIntoView();
  }

  const longest = greatest(data.ops.map((op) => op.seconds));
  if (data.ops.length) choose(data.ops.findIndex((op) => op.seconds === longest));
  else part("graph").hidden = true;
  timelineView(part("timeline"), data.timeline);
  memoryView(part("memory"), data);
  tablesView(part("tables"), data, goTo);

  for (const button of document.querySelectorAll("[data-op]")) {
    const number = data.ops.findIndex((op) => op.names.includes(button.dataset.op));
    if (number < 0)
      button.replaceWith(button.textContent); // such as a parameter's name
    else button.addEventListener("click", () => goTo(number));
  }
  part("theme").addEventListener("click", () => {
    const { style } = document.documentElement;
    const isDark = style.colorScheme
      ? style.colorScheme === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  });
}

start();
