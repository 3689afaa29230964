// One device's memory over the step, by kind.

const PLOT_HEIGHT = 300;

function memoryView(section, { memory: { tick, level, stages }, limit, timeline }) {
  const part = (selector) => section.querySelector(selector);
  const [plot, readout] = [part(".plot"), part(".readout")];
  const kinds = Object.keys(stages[0].by_kind);
  const peak = greatest(stages.map((stage) => stage.bytes));
  // A limit far above the peak would flatten the chart.
  const showsLimit = limit <= 4 * peak;
  const top = showsLimit ? Math.max(peak, limit) : peak;
  const y = scale([0, top], [PLOT_HEIGHT - 24, 22]);
  const cursor = svg("path", { class: "cursor" });
  let [x, samples, position, chosen] = [null, [], 0, null];

  const fullest = () =>
    samples.reduce((best, one, i) => (one.total > samples[best].total ? i : best), 0);

  function area(kind, i) {
    const edge = (count) =>
      samples.map(
        ({ time, held }) => `${x(time).toFixed(1)} ${y(sum(held.slice(0, count))).toFixed(1)}`,
      );
    return svg("path", {
      class: `series ${kind}`,
      d: `M${[...edge(i + 1), ...edge(i).reverse()].join("L")}z`,
    });
  }

  function draw() {
    const width = plot.clientWidth;
    x = scale([0, timeline.seconds], [56, width - 1]);
    const [at, height] = [x(samples[fullest()].time), y(chosen.bytes)];
    const isLate = at > width / 2;
    const limitLabel = {
      class: showsLimit ? "alert" : "",
      x: isLate ? x.start + 4 : x.stop,
      "text-anchor": isLate ? "start" : "end",
    };
    const marks = [
      showsLimit && svg("path", { class: "limit", d: `M${x.start} ${y(limit)}H${x.stop}` }),
      svg(
        "text",
        { ...limitLabel, y: showsLimit ? y(limit) - 6 : 12 },
        `limit ${size(limit)}${showsLimit ? "" : ", far above"}`,
      ),
      svg("circle", { class: "cursor", cx: at, cy: height, r: 3 }),
      svg(
        "text",
        { class: "strong", x: at, y: height - 8, "text-anchor": isLate ? "end" : "start" },
        `peak ${size(chosen.bytes)}`,
      ),
    ];
    cursor.removeAttribute("d");
    fill(
      plot,
      svg(
        "svg",
        { width, height: PLOT_HEIGHT },
        bytesAxis(y, x),
        kinds.map(area),
        timeAxis(x, y(0)),
        marks,
        cursor,
      ),
    );
  }

  function point(next) {
    position = clamp(next, 0, samples.length - 1);
    const { time, held } = samples[position];
    cursor.setAttribute("d", `M${x(time)} ${y.start}V${y.stop}`);
    const amounts = kinds.flatMap((kind, i) => (held[i] ? `${kind} ${size(held[i])}` : []));
    fill(readout, `At ${duration(time)}: ${amounts.join(", ")}.`);
  }

  function choose(number) {
    chosen = stages[number];
    samples = chosen.curve.map(([time, ...levels]) => {
      const held = levels.map((n) => n * level);
      return { time: time * tick, held, total: sum(held) };
    });
    samples.push({ ...samples.at(-1), time: timeline.seconds });
    position = fullest();
    press(buttons, number);
    const { phase, op, micro_batch: microBatch, largest } = chosen;
    const moment = [
      stages.length > 1 && `on stage ${number}`,
      `in the ${phase}${op && ` of ${op}`}`,
      microBatch !== null && `micro-batch ${microBatch}`,
    ];
    fill(part(".moment"), `The largest tensors at the peak, ${moment.filter(Boolean).join(", ")}`);
    fill(part(".largest"), table(LARGEST_COLUMNS, largest.slice(0, 5)));
    fill(readout, "Point at the chart, or use the arrow keys.");
    draw();
  }

  const buttons = stages.map((stage, i) =>
    html(
      "button",
      {
        class: "measure",
        onclick: () => choose(i),
        "aria-label": `Stage ${i}, ${size(stage.bytes)}`,
      },
      html("span", { class: "muted" }, i),
      bar(stage.by_kind, top, showsLimit ? limit : undefined),
      html("span", { class: stage.bytes > limit ? "no" : "" }, size(stage.bytes)),
    ),
  );
  fill(part(".stages div"), buttons);
  part(".stages").hidden = stages.length === 1;
  const present = kinds.filter((_, i) =>
    stages.some(({ curve }) => curve.some((sample) => sample[i + 1])),
  );
  fill(
    part(".legend"),
    present.map((kind) => html("li", { class: kind }, kind)),
  );
  plot.addEventListener("pointermove", (event) =>
    point(lastUpTo(samples, (sample) => sample.time, x.invert(pointerIn(plot, event)[0]))),
  );
  onKeys(plot, {
    ArrowLeft: () => point(position - 1),
    ArrowRight: () => point(position + 1),
    Home: () => point(0),
    End: () => point(Infinity),
  });
  choose(stages.findIndex((stage) => stage.bytes === peak));
  onWidth(plot, draw);
}
