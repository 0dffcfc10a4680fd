// Shows errors, and rewrites the Python argument names in the service's messages as the build form's labels.

import { TOKEN_KEY } from "./api.js";
import { getElement } from "./dom.js";

// Group `quoted` matches the user's own text, such as a column name, which must not be rewritten.
const ARGUMENT_PATTERN = new RegExp(
  [
    /(?<quoted>(?<!\w)'.*?'(?!\w))/,
    /(?<verb>\bpass )?\b(?<name>[a-z_]+)=(?<value>"[^"]*"|\w+)?/,
    /^(body\.(read\.|params\.)?)?(?<subject>[a-z_]+)(?= must |:)/,
    /\bpass (?<flag>overwrite)\b/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

export function translateMessage(message) {
  return message.replace(ARGUMENT_PATTERN, (match, ...rest) => {
    const { verb, name, value, subject, flag } = rest.at(-1);
    const label = getFieldLabel(name ?? subject ?? flag);
    if (!label) return match;
    if (flag) return `select “${label}”`;
    return `${verb ? "set " : ""}“${label}”${value ? ` ${verb ? "to" : "set to"} ${value}` : ""}`;
  });
}

// Wraps an event handler so that an error it throws appears in #error.
export function wrapWithErrorDisplay(handler) {
  return async (event) => {
    if (event?.type === "submit") event.preventDefault();
    if (event instanceof Event) hideError();
    try {
      await handler(event);
    } catch (error) {
      if (error.name !== "AbortError") showError(error);
    }
  };
}

function getFieldLabel(name) {
  return getElement("build").querySelector(`[name="${name}"]`)?.labels[0].firstChild.textContent.trim();
}

function showError(error) {
  let message = translateMessage(error.message);
  if (error.status === 401) {
    const hadToken = sessionStorage.getItem(TOKEN_KEY) !== null;
    message = hadToken ? "This token is not valid. Sign in with another." : "Sign in with a token to use this service.";
    getElement("sign-in").hidden = false;
  }
  getElement("error-text").textContent = message;
  getElement("error").hidden = false;
}

function hideError() {
  getElement("error").hidden = true;
}

getElement("dismiss-error").onclick = hideError;
