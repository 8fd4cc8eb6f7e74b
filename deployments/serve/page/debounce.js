const DEBOUNCE_MS = 80;

/**
 * Return `{ start, cancel }` for a debounced asynchronous task. Both abort the previous run.
 * @param {(signal: AbortSignal) => Promise} runTask
 * @param {Function} onResult - receives the result, unless the run was aborted.
 * @param {Function} onError - receives the error, unless the run was aborted.
 */
export function debounceTask(runTask, onResult, onError) {
  let controller = new AbortController();
  const cancel = () => controller.abort();

  async function start() {
    cancel();
    controller = new AbortController();
    const { signal } = controller;
    await new Promise((resolve) => setTimeout(resolve, DEBOUNCE_MS));
    try {
      signal.throwIfAborted();
      const result = await runTask(signal);
      signal.throwIfAborted();
      onResult(result);
    } catch (error) {
      if (!signal.aborted) onError(error);
    }
  }

  return { start, cancel };
}
