// General helpers for collections, number formatting and web storage.

/** Wrap a function of at most one argument, so that it is computed once per argument. */
function memoize(compute) {
  const cache = new Map();
  return (key) => {
    if (!cache.has(key)) cache.set(key, compute(key));
    return cache.get(key);
  };
}

const listIndices = (length) => Array.from({ length }, (_, index) => index);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** Return a stably sorted copy of `items`. `getKey` is called once per item. */
function sortDescending(items, getKey) {
  const keyedItems = items.map((item) => [getKey(item), item]);
  return keyedItems.sort((a, b) => b[0] - a[0]).map(([, item]) => item);
}

const sortAscending = (items, getKey) => sortDescending(items, (item) => -getKey(item));
/** Sort [key, value] pairs by descending value. */
const sortByValue = (pairs) => sortDescending(pairs, ([, value]) => value);

/** Return a Map from each key to the array of `items` that have it. */
function groupBy(items, getKey) {
  const groups = new Map();
  for (const item of items) {
    const key = getKey(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function decodeBase64(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}

const getNumberFormat = memoize(
  (digits) => new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }),
);
const formatNumber = (value, digits = 0) => getNumberFormat(digits).format(value);
const pluralizeNoun = (count, singular, plural = `${singular}s`) => (count === 1 ? singular : plural);
const formatCount = (count, singular, plural) => `${formatNumber(count)} ${pluralizeNoun(count, singular, plural)}`;
const formatPercent = (fraction, digits = 0) => `${formatNumber(100 * fraction, digits)}%`;
/** Format `fraction` as a percentage, with one decimal below 10%. */
const formatProportion = (fraction) => formatPercent(fraction, fraction < 0.0995 ? 1 : 0);
const formatProbability = (probability) => (probability < 0.005 ? "under 1%" : formatPercent(probability));
const capitalizeText = (text) => text[0].toUpperCase() + text.slice(1);
/** Normalize `text` for case-insensitive comparison. */
const normalizeText = (text) => text.normalize("NFC").toLowerCase();

/** Return the object under `key` in "localStorage" or "sessionStorage", or {} if it is absent or access is denied. */
function readStorage(storageName, key) {
  try {
    return JSON.parse(window[storageName].getItem(key)) ?? {};
  } catch {
    return {};
  }
}

/** Store `value` under `key`. Return false if the browser denies access or its quota is exceeded. */
function writeStorage(storageName, key, value) {
  try {
    window[storageName].setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
