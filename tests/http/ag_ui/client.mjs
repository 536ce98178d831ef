// Drives one HttpAgent of the real client. Each line of input is a turn, and each line of output says how it went.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const require = createRequire(import.meta.url); // unlike import, it looks in NODE_PATH
const { HttpAgent } = require("@ag-ui/client");

let agent, warnings;
console.warn = (...words) => warnings.push(words.join(" ")); // the client warns of whatever it strips from an event
console.error = () => {};

for await (const line of createInterface({ input: process.stdin })) {
  const { url, isNew, say, resume, runId, stopAtText, signalAtText } = JSON.parse(line);
  if (isNew) agent = new HttpAgent({ url });
  agent.url = url;
  if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
  const events = [];
  let result, error;
  warnings = [];
  const subscriber = {
    onEvent: ({ event }) => void events.push(event),
    onTextMessageContentEvent: ({ event }) => {
      if (stopAtText) agent.abortRun();
      if (signalAtText && event.delta === signalAtText.text) process.kill(signalAtText.pid);
    },
  };
  try {
    ({ result } = await agent.runAgent({ resume, runId }, subscriber));
  } catch (thrown) {
    error = thrown.payload ?? String(thrown);
  }
  const { messages, pendingInterrupts: interrupts } = agent;
  console.log(JSON.stringify({ events, result, error, warnings, messages, interrupts }));
}
