// The top of the page: what was run on what, and what to do.

function addHeading({ summary }) {
  document.title = `${summary.workload ?? "A run"}: offsim report`;
  const facts = [
    summary.command === "export" && summary.source,
    summary.steps && `${summary.steps} ${summary.steps === 1 ? "step" : "steps"}`,
    summary.machine,
    summary.device_memory_bytes && `${bytesText(summary.device_memory_bytes)} of device memory`,
    summary.ram_bytes && `${bytesText(summary.ram_bytes)} of RAM`,
    summary.link_bytes_per_s && `${Number((summary.link_bytes_per_s / 1e9).toPrecision(3))} GB/s link`,
  ];
  const line = element("p.faint", facts.filter(Boolean).join(" · "));
  document.querySelector("main").append(element("header", element("h1", summary.workload ?? "A run"), line));
}

function problemsOf(row) {
  return [!row.fits && "does not fit", !row.safe && `is unsafe (${row.hazards})`].filter(Boolean).join(" and ");
}

function outcomeOf(row, bound) {
  const range = row.low_s < row.high_s ? `, ${timeText(row.low_s)} to ${timeText(row.high_s)}` : "";
  return [
    element("p", row.shape && `${row.shape}: `, element("code.schedule", row.schedule)),
    !isUsable(row) && element("p.bad", `This schedule ${problemsOf(row)}.`),
    figures([
      [`in all${range}`, timeText(row.total_s)],
      ["a step", timeText(row.step_s)],
      bound > 0 && [`above the lower bound of ${timeText(bound)}`, shareText(row.step_s / bound - 1)],
      ["device memory", bytesText(row.peak_device_bytes)],
      row.peak_host_bytes !== undefined && ["host memory", bytesText(row.peak_host_bytes)],
      row.setup_s > 0 && ["set-up, once", timeText(row.setup_s)],
    ]),
    (row.python || row.flags) && codeBlock(row.python || row.flags),
  ];
}

function comparisonOf(lead, row, best) {
  const ratio = best?.total_s > 0 ? `, ${(row.total_s / best.total_s).toFixed(2)} times the recommended one` : "";
  return element(
    "p",
    `${lead} takes ${timeText(row.total_s)} in ${bytesText(row.peak_device_bytes)}${ratio}: `,
    element("code", row.schedule),
    !isUsable(row) && element("span.bad", ` It ${problemsOf(row)}.`),
  );
}

function scheduleAdvice({ summary, tables }) {
  const rows = tables.schedules ?? [];
  const recommended = rows.filter((row) => row.recommended);
  const shown = rows.find((row) => row.shown);
  const shapes = [...new Set(rows.map((row) => row.shape))];
  if (shapes.length > 1) {
    return shapes.flatMap((shape) => {
      const row = [...recommended, ...rows.filter(isUsable)].find((each) => each.shape === shape);
      return row ? outcomeOf(row) : element("p.bad", `${shape}: no schedule here is safe and fits.`);
    });
  }
  const [best] = recommended;
  if (!best && shown && summary.command !== "sweep") return outcomeOf(shown, summary.bound_s);
  const fastest = rows.find(isUsable);
  if (!best && fastest) {
    return [element("p", "None that is safe and fits can be set up from Python. The fastest is:"), ...outcomeOf(fastest)];
  }
  if (!best) return [rows.length > 0 && element("p.bad", "No schedule here is safe and fits.")];
  const baseline = rows.find((row) => row.schedule === summary.baseline);
  const isBeaten = fastest && fastest !== shown && fastest.total_s < 0.99 * best.total_s;
  const rival = fastest?.schedule === "plan" ? "What offsim plan finds" : "The fastest, which diffusers and accelerate cannot run,";
  return [
    ...outcomeOf(best, best === shown && summary.bound_s),
    shown && shown !== best && comparisonOf("The schedule that was simulated", shown, best),
    baseline && comparisonOf("The best diffusers or accelerate setting", baseline, best),
    isBeaten && !fastest.python && comparisonOf(rival, fastest, best),
  ];
}

function replayVerdict({ summary, tables }) {
  const [predicted, measured] = ["predicted", "measured"].map(
    (run) => summary[`${run}_s`] ?? tables.time_split?.find((row) => row.run === run)?.total_s,
  );
  if (!(measured > 0) || predicted === undefined) return [];
  const isOnHost = summary.backend === "host" || summary.source?.endsWith("replayed on the host");
  const scale = summary.scale ? `, with tensors at ${summary.scale} of their size` : "";
  const stretch = summary.stretch ? ` and time stretched ${summary.stretch.toPrecision(3)} times` : "";
  return [
    isOnHost && element("p.bad", `This is a replay on the host${scale}${stretch}. It is not a GPU result.`),
    !isOnHost && summary.device && element("p", `Replayed on ${summary.device}${scale}.`),
    summary.inconclusive && element("p.bad", "The times are inconclusive: the computer did not keep its calibrated pace."),
    figures([
      ["predicted", timeText(predicted)],
      ["measured", timeText(measured)],
      ["error of the prediction", errorText(predicted / measured - 1)],
      summary.outputs_match && ["the output, bit for bit", "matches"],
    ]),
    summary.outputs_match === false && element("p.bad", "The output differs from the reference's."),
  ];
}

function addVerdict(report) {
  const { summary, tables } = report;
  const list = (tag, rows, key) => rows && element(tag, rows.slice(0, 20).map((row) => element("li", row[key])));
  const replay = replayVerdict(report);
  const hasAdvice = tables.advice || tables.schedules?.some((row) => row.recommended);
  const isRun = summary.command === "export";
  const basis = summary.basis && element("p.faint", summary.basis);
  const run = isRun && replay.length === 0 && tables.time_split?.length === 1 && tables.time_split[0];
  section(
    "recommendation",
    hasAdvice ? "Recommendation" : "Result",
    summary.reason && element("p.bad", `${summary.reason[0].toUpperCase()}${summary.reason.slice(1)}.`),
    replay,
    run && element("p", `This run takes ${timeText(run.total_s)}, of which the GPU computes for ${timeText(run.compute_s)}.`),
    list("ul", tables.advice, "advice"),
    isRun && tables.schedules && [element("h3", "The best schedule, estimated from this run"), basis],
    summary.command === "replay" && element("h3", "The prediction"),
    scheduleAdvice(report),
    !isRun && basis,
    tables.hazards && [element("h3", "Hazards"), list("ul", tables.hazards, "message")],
    list("ul.faint", tables.notes, "note"),
  );
}
