// What is worked out from curves before they are drawn.

/** @typedef {{x: number[], y: number[]}} Line */

/** Return the index of the first value that is not less than `wanted`. @param {number[]} sorted @param {number} wanted */
export function indexFrom(sorted, wanted) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < wanted) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Return the line's height at that x, or undefined if it does not reach there. @param {Line} line @param {number} at */
export function interpolate({ x, y }, at) {
  const next = indexFrom(x, at);
  if (x[next] === at) return y[next];
  if (next === 0 || next === x.length) return undefined;
  return y[next - 1] + ((y[next] - y[next - 1]) * (at - x[next - 1])) / (x[next] - x[next - 1]);
}

/** Return a curve's reports, or for a thinned one the means of its stretches. @param {Schemas["Curve"]} curve */
export function meansOf(curve) {
  return curve.means ?? { x: curve.x, y: curve.y, count: curve.x.map(() => 1) };
}

/**
 * Return the exponential moving average over the reports, corrected for its start. A thinned curve's extremes would
 * bias it, so it takes the means, each as often as it has reports.
 * @param {Schemas["Curve"]} curve @param {number} weight The share of the average that each report leaves.
 * @returns {Line}
 */
export function smoothed(curve, weight) {
  let [sum, total] = [0, 0];
  /** @param {Schemas["Means"]} means */
  const averagesOver = ({ y, count }) =>
    y.map((value, index) => {
      const kept = weight ** count[index];
      sum = sum * kept + value * (1 - kept);
      total = total * kept + (1 - kept);
      return sum / total;
    });
  averagesOver(curve.earlier);
  const means = meansOf(curve);
  return { x: means.x, y: averagesOver(means) };
}

/** Return the values without the few values at either end that lie far outside the rest. @param {number[]} values */
export function withoutOutliers(values) {
  const sorted = values.filter(Number.isFinite).sort((a, b) => a - b);
  const [low, high] = [0.05, 0.95].map((share) => sorted[Math.round(share * (sorted.length - 1))]);
  return sorted.filter((value) => value >= low - (high - low) && value <= high + (high - low));
}

/** Return the mean and the sample standard deviation of the lines that reach each x of the longest. @param {Line[]} lines */
export function meanAndSpread(lines) {
  const { x } = lines.reduce((longest, line) => ((line.x.at(-1) ?? 0) > (longest.x.at(-1) ?? 0) ? line : longest));
  const columns = x.map((at) => lines.map((line) => interpolate(line, at)).filter((value) => value !== undefined));
  const y = columns.map((values) => values.reduce((sum, value) => sum + value / values.length, 0));
  const spread = columns.map((values, index) =>
    values.length > 1 ? Math.hypot(...values.map((value) => value - y[index])) / Math.sqrt(values.length - 1) : 0,
  );
  return { x, y, spread, seeds: columns.map((values) => values.length) };
}
