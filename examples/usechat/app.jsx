import { useChat } from "@ai-sdk/react";
import { generateId, getToolName, isToolUIPart } from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";

// The gateway stores only the current response, so the page stores the chat id and the history.
const savedChat = JSON.parse(sessionStorage.getItem("chat")) ?? { id: generateId(), messages: [] };

function Chat() {
  const [input, setInput] = useState("");
  const { id, messages, sendMessage, stop, status, error } = useChat({ ...savedChat, resume: true });
  const isRunning = status === "submitted" || status === "streaming";

  useEffect(() => {
    const saveChat = () => sessionStorage.setItem("chat", JSON.stringify({ id, messages }));
    addEventListener("pagehide", saveChat);
    return () => removeEventListener("pagehide", saveChat);
  }, [id, messages]);

  function submitInput(event) {
    event.preventDefault();
    sendMessage({ text: input });
    setInput("");
  }

  async function stopGeneration() {
    // `stop()` alone only disconnects. After the DELETE, the stream ends by itself.
    const response = await fetch(`/api/chat/${id}/stream`, { method: "DELETE" }).catch(() => null);
    if (!response?.ok) stop();
  }

  return (
    <>
      <h1>Reload the page during an answer</h1>
      {messages.map((message) => (
        <article key={message.id} className={message.role}>
          {message.parts.map((part, index) => <Part key={index} part={part} />)}
        </article>
      ))}
      {error && <p role="alert">{error.message}</p>}
      <form onSubmit={submitInput} data-status={status}>
        <input aria-label="Message" value={input} onChange={(event) => setInput(event.target.value)} autoFocus />
        <button disabled={isRunning || !input.trim()}>Send</button>
        <button type="button" disabled={!isRunning} onClick={stopGeneration}>Stop</button>
      </form>
    </>
  );
}

function Part({ part }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (part.type === "reasoning") return <details><summary>Reasoning</summary>{part.text}</details>;
  if (isToolUIPart(part)) return <span className="detail">{getToolName(part)}: {part.state}</span>;
  // A model chooses these URLs, so the page links only to HTTP and loads only inline images.
  if (part.type === "source-url" && /^https?:/.test(part.url)) {
    return <a className="detail" href={part.url} rel="noreferrer">{part.title ?? part.url}</a>;
  }
  if (part.type === "file" && part.url.startsWith("data:image/")) {
    return <img src={part.url} alt={part.filename ?? "Generated image"} />;
  }
  return null;
}

createRoot(document.getElementById("root")).render(<Chat />);
