// Each stage's tasks over the step.

const SERIES = {
  forward: "forward",
  backward: "backward",
  weights: "weight gradients",
  once: "outside the loop",
  update: "update",
  communication: "exposed communication",
  bubble: "bubble",
};

function timelineView(section, { seconds: step, tick, kinds, stages: packed }) {
  const stages = packed.map((tasks) =>
    tasks.map(([kind, microBatch, start]) => {
      const [series, title, seconds, exposed] = kinds[kind];
      return { series, title, microBatch, seconds, exposed, start: start * tick };
    }),
  );
  const [plot, readout] = [".plot", ".readout"].map((name) => section.querySelector(name));
  const lane = clamp(Math.floor(400 / stages.length), 6, 34);
  const height = lane - (lane > 12 ? 3 : 1);
  const bottom = lane * stages.length + 4;
  const digits = String(greatest(stages.flat().map((task) => task.microBatch))).length;
  const [cursor, brush] = ["cursor", "brush"].map((name) => svg("path", { class: name }));
  let [view, x, anchor] = [[0, step], null, null];
  let [stage, position] = [0, 0];

  /** In eighths of a pixel, so that tasks which are too thin to see are sampled evenly. */
  function span({ start, seconds }) {
    return [start, start + seconds].map(
      (time) => Math.round(8 * clamp(x(time), x.start, x.stop)) / 8,
    );
  }

  function draw() {
    const width = plot.clientWidth;
    x = scale(view, [56, width - 1]);
    const paths = { bubble: [], communication: [] };
    const labels = [];
    stages.forEach((tasks, i) => {
      const top = 1 + i * lane;
      paths.bubble.push(box(x.start, top, x.stop - x.start, height));
      if (i % Math.ceil(14 / lane) === 0)
        labels.push(svg("text", { x: 0, y: top + height / 2 + 4 }, `stage ${i}`));
      for (const task of tasks) {
        const [left, right] = span(task);
        if (right === left) continue;
        const length = right - left - (right - left > 5 ? 0.5 : 0);
        const band = (height * task.exposed) / task.seconds;
        (paths[task.series] ??= []).push(box(left, top, length, height - band));
        paths.communication.push(box(left, top + height - band, length, band));
        const text = task.microBatch ?? task.title.split(" ")[0];
        if (
          length > 4 + 6 * (text.length ?? digits) &&
          height - band > 12 &&
          task.series !== "once"
        ) {
          const place = {
            x: left + length / 2,
            y: top + (height - band) / 2 + 4,
            "text-anchor": "middle",
          };
          labels.push(
            svg(
              "text",
              { class: task.series === "backward" ? "on-dark" : "on-light", ...place },
              text,
            ),
          );
        }
      }
    });
    const shapes = Object.entries(paths).map(([series, d]) =>
      svg("path", { class: `series ${series}`, d: d.join("") }),
    );
    cursor.removeAttribute("d");
    fill(
      plot,
      svg(
        "svg",
        { width, height: bottom + 22 },
        shapes,
        labels,
        timeAxis(x, bottom),
        cursor,
        brush,
      ),
    );
  }

  function look(start, length) {
    length = clamp(length, step / 1e5, step);
    start = clamp(start, 0, step - length);
    view = [start, start + length];
    draw();
  }

  function zoom(factor) {
    const task = cursor.hasAttribute("d") && stages[stage][position];
    const centre = task ? task.start + task.seconds / 2 : (view[0] + view[1]) / 2;
    const length = Math.min(step, (view[1] - view[0]) * factor);
    look(centre - length / 2, length);
    if (task) point(position);
  }

  function point(next) {
    position = clamp(next, 0, stages[stage].length - 1);
    const task = stages[stage][position];
    if (!task) return;
    if (task.start > view[1] || task.start + task.seconds < view[0]) {
      look(task.start - (view[1] - view[0]) / 2, view[1] - view[0]);
    }
    const [left, right] = span(task);
    cursor.setAttribute("d", box(left, 1 + stage * lane, right - left, height));
    const which = task.microBatch === null ? "" : `, micro-batch ${task.microBatch}`;
    const exposed = task.exposed
      ? `, of which ${duration(task.exposed)} is exposed communication`
      : "";
    fill(
      readout,
      `Stage ${stage}, ${task.title}${which}: starts at ${duration(task.start)} and takes ${duration(task.seconds)}${exposed}.`,
    );
  }

  function pointAt(next, time = stages[stage][position]?.start) {
    stage = clamp(next, 0, stages.length - 1);
    const found = lastUpTo(stages[stage], (task) => task.start, time);
    const task = stages[stage][found];
    if (task && task.start <= view[1] && task.start + task.seconds >= view[0]) point(found);
  }

  plot.addEventListener("pointerdown", (event) => {
    anchor = pointerIn(plot, event)[0];
    plot.setPointerCapture(event.pointerId);
  });
  plot.addEventListener("pointermove", (event) => {
    const [left, top] = pointerIn(plot, event);
    if (anchor === null) pointAt(Math.floor(top / lane), x.invert(left));
    else brush.setAttribute("d", box(anchor, 0, left - anchor, bottom));
  });
  plot.addEventListener("pointerup", (event) => {
    const [left, top] = pointerIn(plot, event);
    const [from, to] = [Math.min(anchor ?? left, left), Math.max(anchor ?? left, left)];
    if (to - from > 4) look(x.invert(from), x.invert(to) - x.invert(from));
    else pointAt(Math.floor(top / lane), x.invert(left));
  });
  plot.addEventListener("lostpointercapture", () => {
    anchor = null;
    brush.removeAttribute("d");
  });
  onKeys(plot, {
    ArrowLeft: () => point(position - 1),
    ArrowRight: () => point(position + 1),
    ArrowUp: () => pointAt(stage - 1),
    ArrowDown: () => pointAt(stage + 1),
    Home: () => point(0),
    End: () => point(Infinity),
    "+": () => zoom(0.5),
    "-": () => zoom(2),
  });
  for (const button of section.querySelectorAll("[data-zoom]")) {
    button.addEventListener("click", () => zoom(Number(button.dataset.zoom)));
  }

  const present = new Set([
    ...kinds.map(([series]) => series),
    "communication",
    stages.length > 1 && "bubble",
  ]);
  const legend = Object.entries(SERIES).filter(([series]) => present.has(series));
  fill(
    section.querySelector(".legend"),
    legend.map(([series, name]) => html("li", { class: series }, name)),
  );
  onWidth(plot, draw);
}
