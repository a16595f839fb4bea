"use strict";
const samples = JSON.parse(document.getElementById("data").textContent);
const [search, where, kind, count, list, more] = ["search", "where", "kind", "count", "samples", "more"].map((id) =>
  document.getElementById(id),
);
const PAGE = 25;

// append() makes text nodes of strings, so nothing that a model wrote is ever parsed.
function element(tag, children, className = "") {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function entry(sample) {
  const [verdict, ...others] = sample.kinds;
  const about = [sample.where, `${sample.tokens} tokens`, ...others].join(", ");
  return element("details", [
    element("summary", [element("b", [verdict], verdict), element("span", [about]), sample.question.slice(0, 200)]),
    element("h4", ["Question"]),
    element("pre", [sample.question]),
    element("h4", [`Reply. Its answer: ${sample.answer ?? "none"}. The gold: ${sample.gold ?? "none"}.`]),
    element("pre", [sample.response]),
  ]);
}

function show(limit) {
  const text = search.value.toLowerCase();
  const found = samples.filter(
    (sample) =>
      (!where.value || sample.where === where.value) &&
      (!kind.value || sample.kinds.includes(kind.value)) &&
      `${sample.question}\n${sample.response}`.toLowerCase().includes(text),
  );
  list.replaceChildren(...found.slice(0, limit).map(entry));
  count.textContent = `${found.length} of ${samples.length}`;
  more.hidden = found.length <= limit;
}

if (samples.length) {
  const places = [...new Set(samples.map((sample) => sample.where))];
  places.sort(new Intl.Collator("en", { numeric: true }).compare);
  where.append(...places.map((place) => new Option(place, place)));
  for (const filter of [search, where, kind]) filter.addEventListener("input", () => show(PAGE));
  more.addEventListener("click", () => show(list.children.length + 4 * PAGE));
  show(PAGE);
}
