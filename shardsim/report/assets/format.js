// Numbers as the terminal spells them.

const BYTES = ["B", "KiB", "MiB", "GiB", "TiB"].map((name, i) => ({ name, scale: 1024 ** i }));
const SECONDS = ["us", "ms", "s"].map((name, i) => ({ name, scale: 1000 ** i / 1e6 }));

function unitFor(value, units) {
  return units.findLast((unit) => value >= unit.scale) ?? units[0];
}

const formats = [];

function count(value, digits = 0) {
  formats[digits] ??= new Intl.NumberFormat("en", {
    minimumFractionDigits: digits,
    maximumFractionDigits: digits,
  });
  return formats[digits].format(value);
}

function size(bytes) {
  const { name, scale } = unitFor(bytes, BYTES);
  return `${count(bytes / scale, scale > 1 ? 1 : 0)} ${name}`;
}

function duration(seconds) {
  const { name, scale } = unitFor(seconds, SECONDS);
  return `${count(seconds / scale, 2)} ${name}`;
}

/** For a change in what `spell` spells. */
function signed(spell) {
  return (change) => {
    const text = spell(Math.abs(change));
    return text === spell(0) ? "0" : `${change > 0 ? "+" : "−"}${text}`;
  };
}

/** As in "0-3, 8, 9", or "0, 8, 16, …, 120" if that would be long. */
function numbers(sorted) {
  const runs = [];
  for (const n of sorted) {
    if (runs.at(-1)?.at(-1) === n - 1) runs.at(-1).push(n);
    else runs.push([n]);
  }
  const texts = runs.map((run) => (run.length > 2 ? `${run[0]}-${run.at(-1)}` : run.join(", ")));
  return (texts.length > 5 ? [...texts.slice(0, 3), "…", texts.at(-1)] : texts).join(", ");
}

/** As in "(4,1) (2,1)", with the real cuts in bold. */
function strategyCode(strategy) {
  const cut = (ways, i) => [i > 0 && ",", ways > 1 ? html("b", {}, ways) : ways];
  return html(
    "code",
    { class: "strategy" },
    strategy.map((cuts, i) => [i > 0 && " ", "(", cuts.map(cut), ")"]),
  );
}
