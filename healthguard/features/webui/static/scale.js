// Turns a signal's values into colours, and finds the GPUs that differ from the rest of their node.

export const STEPS = 9;
const NOISE = 6; // How many times the fleet's usual difference a GPU must be off by,
const SHARE = 0.08; // and by what share of its node's median.

const quantile = (sorted, share) => sorted[Math.round((sorted.length - 1) * share)];
const known = (values) => values.filter((value) => value === value).sort();

/** `starts` has each node's first cell, and then the number of cells. */
export function scaleOf(values, starts, relative) {
  const medians = new Float32Array(values.length), gaps = new Float32Array(values.length);
  for (let node = 0; node + 1 < starts.length; node++) {
    const own = known(values.subarray(starts[node], starts[node + 1]));
    medians.fill((own[(own.length - 1) >> 1] + own[own.length >> 1]) / 2, starts[node], starts[node + 1]);
  }
  values.forEach((value, cell) => (gaps[cell] = value - medians[cell]));
  const all = known(values), usual = quantile(known(gaps.map(Math.abs)), 0.5) ?? 0;
  const odd = new Int8Array(values.length);
  const bar = (cell) => Math.max(NOISE * usual, SHARE * Math.abs(medians[cell]));
  gaps.forEach((gap, cell) => (odd[cell] = Math.abs(gap) > bar(cell) ? Math.sign(gap) : 0));
  // The scale leaves out the extremes, so that one outlier does not give all other values the same colour.
  const reach = 1.5 * Math.max(NOISE * usual, SHARE * Math.abs(quantile(all, 0.5) ?? 0)) || 1;
  const trimmed = [quantile(all, 0.002), quantile(all, 0.998)];
  const [low, high] = relative ? [-reach, reach] : trimmed[0] < trimmed[1] ? trimmed : [all[0], all.at(-1)];
  const step = (cell) => {
    const share = high > low ? ((relative ? gaps : values)[cell] - low) / (high - low) : 0;
    return Math.max(0, Math.min(STEPS - 1, Math.floor(share * STEPS)));
  };
  return { values, medians, odd, low, high, step, ramp: relative ? "apart" : "level" };
}
