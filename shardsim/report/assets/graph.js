// The graph as rows, with its edges in lanes beside them like the branches of a commit log.

const ROW = 26;
const LANE = 13;
const MOST_LANES = 10;
const ROWS_AT_A_TIME = 300;

/** The rows to show. A block has a heading, which takes the block's edges if it is closed. */
function visibleRows({ rows, blocks }) {
  const shown = [];
  const standsFor = [];
  rows.forEach((row, i) => {
    const block = blocks[row.block];
    if (block && rows[i - 1]?.block !== row.block) shown.push({ heading: block, reads: [] });
    if (!block || block.open) shown.push({ ...row, reads: [] });
    const here = (standsFor[i] = shown.length - 1);
    shown[here].reads.push(...row.reads.map((j) => standsFor[j]).filter((j) => j !== here));
  });
  return shown;
}

/** Gives each row a lane, which its result keeps until its last reader. */
function assignLanes(rows) {
  const lastReader = new Map(rows.flatMap((row, i) => row.reads.map((j) => [j, i])));
  const lanes = [];
  rows.forEach((row, i) => {
    row.entering = row.reads.map((j) => rows[j].lane);
    const ending = row.reads.filter((j) => lastReader.get(j) === i).map((j) => rows[j].lane);
    for (const lane of ending) lanes[lane] = false;
    row.passing = range(lanes.length).filter((lane) => lanes[lane]);
    row.lane = ending.length ? Math.min(...ending) : [...lanes, false].indexOf(false);
    row.leaves = lanes[row.lane] = lastReader.has(i);
  });
}

function edges(row, width) {
  const at = (lane) => 6 + Math.min(lane, MOST_LANES - 1) * LANE;
  const [x, y] = [at(row.lane), ROW / 2];
  const lines = [
    ...row.passing.map((lane) => `M${at(lane)} 0V${ROW}`),
    ...row.entering.map((lane) => `M${at(lane)} 0Q${at(lane)} ${y} ${x} ${y}`),
    row.leaves ? `M${x} ${y}V${ROW}` : "",
  ];
  let dot = svg("circle", { class: "dot", cx: x, cy: y, r: 4 });
  if ("collective" in row) dot = svg("path", { class: "dot", d: `M${x} ${y - 6}l6 6l-6 6l-6 -6z` });
  if (row.heading)
    dot = !row.heading.open && svg("path", { class: "dot", d: box(x - 5, y - 5, 10, 10) });
  const path = svg("path", { class: "edge", d: lines.join("") });
  return svg("svg", { width, height: ROW, "aria-hidden": true }, path, dot);
}

/** Returns a function that chooses an op by its number. */
function graphView(list, data, onChoice) {
  const { graph, ops, collectives } = data;
  const longest = greatest([...ops, ...collectives].map((one) => one.seconds));
  let [rows, buttons, limit] = [[], [], ROWS_AT_A_TIME];

  function cells(name, note, cuts, time) {
    return [
      html("span", { class: "name" }, name, html("small", {}, note)),
      html("span", { class: "cuts" }, cuts),
      html("span", { class: "time" }, time && bar(time, longest)),
    ];
  }

  function described(row) {
    if (row.heading) return ["block", cells(row.heading.name, `× ${count(row.heading.count)}`)];
    if ("input" in row) return ["input", cells(`input ${row.input}`, row.spec)];
    if ("op" in row) {
      const { kind, strategy, seconds } = ops[row.op];
      return ["op", cells(row.name, kind, strategyCode(strategy), { compute: seconds })];
    }
    const { kind, group, bytes, seconds, op, names, what } = collectives[row.collective];
    const some =
      names.length < ops[op].names.length ? `, in ${names.length} of ${ops[op].names.length}` : "";
    const note = `${what && `of ${what}, `}${kind === "Send" ? "between stages" : `${count(group)} ranks`}${some}`;
    return ["collective", cells(kind, note, size(bytes), { communication: seconds })];
  }

  function draw() {
    rows = visibleRows(graph);
    assignLanes(rows);
    const width = LANE * Math.min(MOST_LANES, 1 + greatest(rows.map((row) => row.lane)));
    buttons = rows.slice(0, limit).map((row, i) => {
      const [type, content] = described(row);
      const attributes = { class: `row ${type}${"block" in row ? " inside" : ""}`, tabindex: -1 };
      if (row.heading) attributes["aria-expanded"] = row.heading.open;
      return html(
        "button",
        { ...attributes, onclick: () => activate(i) },
        edges(row, width),
        content,
      );
    });
    const more = `Show more: ${count(rows.length - limit)} rows are left`;
    // A block's rows stand together, so that its heading stays in view for as long as they do.
    const groups = [];
    buttons.forEach((button, i) =>
      "block" in rows[i] ? groups.at(-1).push(button) : groups.push([button]),
    );
    fill(
      list,
      groups.map((group) => html("div", {}, group)),
      rows.length > limit &&
        html("button", { class: "row link", onclick: () => moveTo(limit) }, more),
    );
  }

  function mark(i) {
    if (i >= limit) {
      limit = i + ROWS_AT_A_TIME;
      draw();
    }
    buttons.forEach((button, j) => {
      button.tabIndex = j === i ? 0 : -1;
      button.setAttribute("aria-current", j === i);
    });
    const op = ops[rows[i].op ?? collectives[rows[i].collective]?.op];
    if (op) onChoice(op);
  }

  function moveTo(i) {
    mark((i = clamp(i, 0, rows.length - 1)));
    buttons[i].focus();
  }

  function activate(i) {
    if (rows[i].heading) {
      rows[i].heading.open = !rows[i].heading.open;
      draw();
    }
    moveTo(i);
  }

  const focused = () => buttons.indexOf(document.activeElement);
  onKeys(list, {
    ArrowUp: () => moveTo(focused() - 1),
    ArrowDown: () => moveTo(focused() + 1),
    Home: () => moveTo(0),
    End: () => moveTo(Math.min(rows.length, limit) - 1),
  });

  return (number) => {
    const block = graph.blocks[graph.rows.find((row) => row.op === number).block];
    if (block) block.open = true;
    draw();
    const i = rows.findIndex((row) => row.op === number);
    mark(i);
    const below = buttons[i].getBoundingClientRect().top - list.getBoundingClientRect().top;
    if (below < ROW || below > list.clientHeight - ROW)
      list.scrollTop += ROW * Math.round((below - list.clientHeight / 2) / ROW);
    return buttons[i];
  };
}
