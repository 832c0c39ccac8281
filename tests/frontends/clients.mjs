// The real clients, driven by one JSON command a line. Each reply is what the page then holds.
// Run it from a folder that has the packages installed.
import { createInterface } from "node:readline";
import { HttpAgent, buildResumeArray } from "@ag-ui/client";
import { MessageSchema } from "@ag-ui/core/schemas";
import * as ai from "ai";
import * as ai6 from "ai6";

class VercelPage {
  constructor(sdk, { url, chat, headers }, loaded) {
    const state = {
      status: "ready",
      messages: loaded.messages,
      pushMessage: (message) => state.messages.push(structuredClone(message)),
      popMessage: () => state.messages.pop(),
      replaceMessage: (index, message) => {
        state.messages[index] = structuredClone(message);
        for (const part of message.parts) if (part.preliminary) this.saw(part.output);
        for (const part of message.parts) if (part.text) this.saw(part.text);
      },
      snapshot: structuredClone,
    };
    this.sdk = sdk;
    this.chat = new (class extends sdk.AbstractChat {})({
      id: chat,
      state,
      transport: new sdk.DefaultChatTransport({ api: url, headers }),
      sendAutomaticallyWhen: sdk.lastAssistantMessageIsCompleteWithApprovalResponses,
    });
  }

  send(text, files = []) {
    const parts = files.map(({ type, name, data }) => ({
      type: "file", mediaType: type, filename: name, url: `data:${type};base64,${data}`,
    }));
    return this.chat.sendMessage({ text, files: parts });
  }

  async decide(approved, reason) {
    for (const part of this.chat.lastMessage.parts.filter((p) => p.state === "approval-requested"))
      await this.chat.addToolApprovalResponse({ id: part.approval.id, approved, reason });
    do await new Promise((resolve) => setTimeout(resolve, 10));
    while (["submitted", "streaming"].includes(this.chat.status));
  }

  retry() { return this.chat.regenerate(); }
  stop() { this.chat.stop(); }

  async held() {
    const messages = this.chat.messages.filter((message) => message.parts.length);
    if (messages.length) await this.sdk.validateUIMessages({ messages });
    return { messages, error: this.chat.error?.message, metadata: this.chat.lastMessage?.metadata };
  }
}

class AgUiPage {
  constructor({ url, chat, headers }, loaded) {
    this.agent = new HttpAgent({ url, headers, threadId: chat, initialMessages: loaded.messages });
    this.agent.pendingInterrupts = loaded.interrupts ?? [];
  }

  async run() {
    this.error = undefined;
    const resume = this.agent.pendingInterrupts.length ? this.resume : undefined;
    const note = ({ event }) => {
      this.metadata = event.metadata;
      this.error = event.message;
    };
    await this.agent.runAgent({ resume }, {
      onRunStartedEvent: note,
      onRunFinishedEvent: note,
      onRunErrorEvent: note,
      onActivitySnapshotEvent: ({ event }) => this.saw(event.content.data),
      onTextMessageContentEvent: ({ event, textMessageBuffer }) => this.saw(textMessageBuffer + event.delta),
    }).catch((error) => { this.error = error.message; });
  }

  send(text, files = []) {
    const parts = files.map(({ type, name, data }) => ({
      type: "document", source: { type: "data", mimeType: type, value: data }, metadata: { filename: name },
    }));
    const content = files.length ? [...parts, { type: "text", text }] : text;
    this.agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    return this.run();
  }

  decide(approved, reason) {
    const open = this.agent.pendingInterrupts;
    const answer = { status: "resolved", payload: { approved, reason } };
    this.resume = buildResumeArray(open, Object.fromEntries(open.map(({ id }) => [id, answer])));
    return this.run();
  }

  retry() { return this.run(); }
  stop() { this.agent.abortRun(); }

  held() {
    const { messages, pendingInterrupts: interrupts } = this.agent;
    messages.forEach((message) => MessageSchema.parse(message));
    return { messages, interrupts, error: this.error, metadata: this.metadata };
  }
}

const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
const pages = new Map();

async function open({ client, load, ...where }) {
  const loaded = load
    ? await (await fetch(`${where.url}/${where.chat}`, { headers: where.headers })).json()
    : { messages: [] };
  return client === "ag-ui" ? new AgUiPage(where, loaded) : new VercelPage({ ai, ai6 }[client], where, loaded);
}

async function perform({ page: name, action, args, stopAt }) {
  if (action === "open") pages.set(name, await open(...args));
  const page = pages.get(name);
  const seen = new Set();
  page.saw = (thing) => {
    seen.add(thing);
    if (thing === stopAt) page.stop();
  };
  if (action !== "open") await page[action](...args);
  return { ...(await page.held()), seen: [...seen], warnings: warnings.splice(0) };
}

for await (const line of createInterface({ input: process.stdin })) {
  const reply = await perform(JSON.parse(line)).catch((error) => ({ crash: String(error.stack) }));
  console.log(JSON.stringify(reply));
}
process.exit();
