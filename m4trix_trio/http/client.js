// A browser's client for a network that m4trix_trio exposes. It is an ES module with no dependencies.

const RUN_ENDS = new Set(["m4trix:run.completed", "m4trix:run.failed", "m4trix:run.cancelled"]);
// A proxy with no server behind it, a server that is stopping or full, and a user at their limit.
const WORTH_RETRYING = new Set([408, 429, 502, 503, 504]);
// A request that was in line when its server stopped is told one of these, and has stored nothing.
const SERVER_STOPPED = new Set(["drained", "plane-closed"]);

/** The server has refused a request, and would refuse it again. `code` is the `error` of its JSON. */
export class RefusedError extends Error {
  constructor(status, body) {
    const issues = body.issues?.map(({ path, message }) => (path ? `${path}: ${message}` : message)).join("; ");
    super(body.message ?? issues ?? `The server answered ${status}${body.error ? ` (${body.error})` : ""}.`);
    Object.assign(this, { name: "RefusedError", status, code: body.error ?? null, body });
  }
}

export const endsRun = event => RUN_ENDS.has(event.name);

/** An event's place in its run. Of two copies of a run's events, keep those whose place is higher than any before. */
export const placeOf = event => Number(/-(\d+)$/.exec(event.meta.eventId ?? "")?.[1] ?? Infinity);

/** A new idempotency key. `crypto.randomUUID` is missing on plain HTTP. */
export const newKey = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(16)), byte => byte.toString(16).padStart(2, "0")).join("");

/** One conversation. */
export class Client {
  #url; #headers; #credentials; #onStatus; #silenceMs;
  #retrying = new Set();
  #lastInLine = Promise.resolve();

  constructor({ url = new URL(".", import.meta.url), contextId = null, headers = {}, credentials = "same-origin",
                onStatus = () => {}, silenceMs = 45_000 } = {}) {
    this.contextId = contextId;
    this.#url = new URL(String(url).replace(/\/?$/, "/"), globalThis.location?.href);
    this.#headers = headers;
    this.#credentials = credentials;
    this.#onStatus = onStatus;
    this.#silenceMs = silenceMs;
  }

  /** Start a run, and yield its events up to its end. Turns start in the order in which they are first iterated. */
  async *send(data, { key = newKey(), signal, onAccepted } = {}) {
    const ahead = this.#lastInLine, retries = {};
    let leaveLine, lastEventId = null;
    const left = new Promise(resolve => { leaveLine = resolve; });
    this.#lastInLine = ahead.then(() => left);
    try {
      await orAborted(ahead, signal);
      // A repeat must be the very same request, so it does not take up a context id that the first was given.
      const start = { body: JSON.stringify(data), query: { contextId: this.contextId }, headers: { "Idempotency-Key": key } };
      const onResponse = ({ headers }) => {
        this.contextId = decodeURIComponent(headers.get("X-Context-Id"));
        onAccepted?.({ contextId: this.contextId, runId: decodeURIComponent(headers.get("X-Run-Id")) });
      };
      for (;; await this.#pause(retries, signal)) {
        const request = lastEventId ? { headers: { "Last-Event-ID": lastEventId } } : start;
        for await (const { id, event } of this.#frames("", { ...request, signal }, retries, onResponse)) {
          if (id) { lastEventId = id; leaveLine(); }
          if (!event) continue;
          if (!id && callsForRetry(event, lastEventId !== null)) break;
          retries.count = 0;
          yield event;
          if (endsRun(event)) return;
        }
      }
    } finally {
      leaveLine();
      this.#setRetrying(retries, false);
    }
  }

  /** Yield the events of all the conversation's runs, for ever. Each stored one has a `cursor` to give as `after`. */
  async *follow({ after = null, signal } = {}) {
    const retries = {}, { contextId } = this;
    try {
      for (;; await this.#pause(retries, signal)) {
        for await (const { id, event } of this.#frames("follow", { query: { contextId, after }, signal }, retries)) {
          after = id ?? after;
          retries.count = 0;
          if (event) yield { ...event, cursor: id ?? null };
        }
      }
    } finally {
      this.#setRetrying(retries, false);
    }
  }

  history({ before, after, limit, signal } = {}) {
    return this.#json("history", { query: { contextId: this.contextId, before, after, limit }, signal });
  }

  questions({ after, limit, signal } = {}) {
    return this.#json("questions", { query: { contextId: this.contextId, after, limit }, signal });
  }

  /** The key lets a retry succeed if it was this answer that closed the question. */
  answer(id, payload, { name, key = newKey(), signal } = {}) {
    const body = JSON.stringify({ id, name, payload }), headers = { "Idempotency-Key": key };
    return this.#json("answer", { query: { contextId: this.contextId }, body, headers, signal });
  }

  cancel(runId, { signal } = {}) {
    return this.#json("cancel", { query: { contextId: this.contextId, runId }, body: "{}", signal });
  }

  /** It is sent once, since a repeat would publish the event twice. */
  async reply(runId, message, { signal } = {}) {
    const query = { contextId: this.contextId, runId };
    const response = await fetch(await this.#request("reply", { query, body: JSON.stringify(message), signal }));
    if (!response.ok) throw await refusal(response);
  }

  async #json(path, request) {
    const retries = {};
    try {
      for (;; await this.#pause(retries, request.signal)) {
        let text = "";
        for await (const chunk of this.#chunks(path, request, retries)) {
          if (chunk === null) return JSON.parse(text);
          text += chunk;
        }
      }
    } finally {
      this.#setRetrying(retries, false);
    }
  }

  /** The whole frames of one connection. */
  async *#frames(path, request, retries, onResponse) {
    let rest = "";
    for await (const chunk of this.#chunks(path, request, retries, onResponse)) {
      const frames = (rest + (chunk ?? "")).split("\n\n");
      rest = frames.pop();
      for (const frame of frames) {
        const lines = frame.split("\n"), field = name => lines.find(line => line.startsWith(name))?.slice(name.length);
        const data = field("data: ");
        yield { id: field("id: "), event: data && JSON.parse(data) };
      }
    }
  }

  /** The text of one response, and then null if it was whole. It just ends if another try may do better. */
  async *#chunks(path, request, retries, onResponse) {
    const connection = new AbortController(), drop = () => connection.abort();
    // A connection can die without a sign. The server sends heartbeats, so a long silence means that it has.
    const unlessLost = async promise => {
      const timer = setTimeout(drop, this.#silenceMs);
      try {
        return await promise;
      } catch {
        request.signal?.throwIfAborted();
        return null;
      } finally {
        clearTimeout(timer);
      }
    };
    request.signal?.throwIfAborted();
    request.signal?.addEventListener("abort", drop);
    try {
      const response = await unlessLost(fetch(await this.#request(path, { ...request, signal: connection.signal })));
      if (!response) return;
      if (WORTH_RETRYING.has(response.status)) {
        retries.atLeastMs = 1000 * Number(response.headers.get("Retry-After")) || 0;
        return;
      }
      if (!response.ok) throw await refusal(response);
      this.#setRetrying(retries, false);
      onResponse?.(response);
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let read; (read = await unlessLost(reader.read())); ) {
        yield read.done ? null : read.value;
        if (read.done) return;
      }
    } finally {
      request.signal?.removeEventListener("abort", drop);
      drop();
    }
  }

  async #request(path, { query = {}, headers, body, signal }) {
    const url = new URL(path, this.#url);
    for (const [name, value] of Object.entries(query)) if (value != null) url.searchParams.set(name, value);
    const own = typeof this.#headers === "function" ? await this.#headers() : this.#headers;
    const all = { ...own, ...headers, ...(body && { "Content-Type": "application/json" }) };
    return new Request(url, { method: body ? "POST" : "GET", headers: all, body, signal, credentials: this.#credentials, cache: "no-store" });
  }

  /** Wait up to twice as long after each failure, at most 5 s. Chance keeps all clients from coming back at once. */
  async #pause(retries, signal) {
    this.#setRetrying(retries, true);
    const most = Math.min(250 * 2 ** (retries.count ??= 0), 5000);
    const ms = Math.max(most * (1 + Math.random()) / 2, retries.atLeastMs ?? 0);
    Object.assign(retries, { count: retries.count + 1, atLeastMs: 0 });
    await orAborted(new Promise(resolve => setTimeout(resolve, ms)), signal);
  }

  #setRetrying(retries, isRetrying) {
    const was = this.#retrying.size > 0;
    if (isRetrying) this.#retrying.add(retries); else this.#retrying.delete(retries);
    if (was !== this.#retrying.size > 0) this.#onStatus(was ? "connected" : "reconnecting");
  }
}

/** Whether an event with no id is the stream's own ending, after which the request should be made again. */
function callsForRetry({ name, payload }, hasStarted) {
  if (name === "m4trix:run.cancelled") return !hasStarted && SERVER_STOPPED.has(payload.reason);
  return name === "m4trix:run.failed" && ["stream-error", "not-started"].includes(payload.error.kind);
}

async function refusal(response) {
  return new RefusedError(response.status, (await response.json().catch(() => null)) ?? {});
}

function orAborted(promise, signal) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const abort = () => reject(signal.reason);
    signal?.addEventListener("abort", abort);
    promise.then(resolve).finally(() => signal?.removeEventListener("abort", abort));
  });
}
