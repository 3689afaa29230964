// Scales and axes.

function scale([low, high], [start, stop]) {
  const slope = (stop - start) / (high - low || 1);
  const place = (value) => start + (value - low) * slope;
  return Object.assign(place, {
    low,
    high,
    start,
    stop,
    invert: (at) => low + (at - start) / slope,
  });
}

/** Round values in one unit, about `gap` pixels apart. */
function ticks({ low, high, start, stop }, units, gap) {
  if (high <= low) return [];
  const unit = unitFor(high, units);
  const rough = ((high - low) / unit.scale) * (gap / Math.abs(stop - start));
  const power = Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((n) => n * 10 ** power).find((n) => n >= rough);
  const digits = Math.max(0, -Math.floor(Math.log10(step)));
  const found = [];
  for (let i = Math.ceil(low / unit.scale / step); i * step * unit.scale <= high; i++) {
    const label = i ? `${count(i * step, digits)} ${unit.name}` : "0";
    found.push({ value: i * step * unit.scale, label });
  }
  return found;
}

function timeAxis(x, y) {
  return [
    svg("path", { class: "rule", d: `M${x.start} ${y + 0.5}H${x.stop}` }),
    ticks(x, SECONDS, 70).map(({ value, label }) => [
      svg("path", { class: "rule", d: `M${Math.round(x(value)) + 0.5} ${y}v5` }),
      svg(
        "text",
        { x: x(value), y: y + 18, "text-anchor": x(value) > x.stop - 24 ? "end" : "middle" },
        label,
      ),
    ]),
  ];
}

function bytesAxis(y, x) {
  return ticks(y, BYTES, 36).map(({ value, label }) => [
    svg("path", { class: "rule", d: `M${x.start} ${Math.round(y(value)) + 0.5}H${x.stop}` }),
    svg("text", { x: x.start - 8, y: y(value) + 4, "text-anchor": "end" }, label),
  ]);
}

/** The position of the last item whose key is at most `value`, or else of the first. */
function lastUpTo(items, key, value) {
  let [low, high] = [0, items.length - 1];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (key(items[middle]) <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}
