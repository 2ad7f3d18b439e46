// Spreads rendering over animation frames, so that a burst or a reload does not block the page.

import { throttleToAnimationFrame } from "./dom.js";

// Style and layout then take several times as long.
const SCRIPT_BUDGET_MS = 6;

const tasks = new Set();
const scheduleFrame = throttleToAnimationFrame(runTasks);

/** Queues `task`, unless it is queued. A task that has more to render schedules itself again. */
export function scheduleRendering(task) {
  tasks.add(task);
  scheduleFrame();
}

function runTasks() {
  const deadline = performance.now() + SCRIPT_BUDGET_MS;
  // The iteration also visits the tasks that are added during it.
  for (const task of tasks) {
    tasks.delete(task);
    task();
    if (performance.now() > deadline) return scheduleFrame();
  }
}
