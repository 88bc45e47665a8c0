// Formats quantities and times as iostall's terminal output does.

function figure(value) {
  const digits = Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en-US", digits);
}

function duration(seconds) {
  const scales = [[1e-3, 1e-6, "µs"], [1, 1e-3, "ms"], [120, 1, "s"], [7200, 60, "min"], [Infinity, 3600, "h"]];
  const [, scale, unit] = scales.find(([limit]) => Math.abs(seconds || 1) < limit);
  return `${figure(seconds / scale)} ${unit}`;
}

function size(bytes) {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log10(Math.abs(bytes)) / 3)));
  return `${figure(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function inUnit(value, unit) {
  const formatters = {
    seconds: duration,
    bytes: size,
    fraction: () => `${figure(value * 100)}%`,
    bytes_per_second: () => `${size(value)}/s`,
    per_second: () => `${figure(value)}/s`,
  };
  return (formatters[unit] ?? figure)(value);
}

// A time such as 1:05.3 or 2:00:00, with enough decimals to distinguish times that are `apart` seconds apart.
function elapsed(seconds, apart) {
  const decimals = Math.max(0, Math.ceil(-Math.log10(apart) - 1e-9));
  const whole = Number(Math.abs(seconds).toFixed(decimals));
  const minutes = Math.floor(whole / 60);
  const rest = (whole % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0");
  const lead = minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}`;
  return `${seconds < 0 && whole ? "-" : ""}${lead}:${rest}`;
}

function date(unixSeconds) {
  return `${new Date(unixSeconds * 1000).toISOString().slice(0, 19).replace("T", " ")} UTC`;
}

// The smallest of 1, 2, 5, 10, 20... that is at least `value`.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value * (1 - 1e-6));
}

// Rounds up to a round step on a clock, such as 15 s, 10 min or 6 h.
function roundUpTime(seconds) {
  const steps = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
  return seconds < 1 ? roundUp(seconds) : (steps.find((step) => step >= seconds) ?? 86400 * roundUp(seconds / 86400));
}
