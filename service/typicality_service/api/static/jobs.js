// Uploads files, submits a job, and shows its progress. The job is saved in localStorage until it ends,
// so the page resumes polling after a reload.

import { fetchBody, fetchJson, postJson } from "./api.js";
import { getElement } from "./dom.js";
import { wrapWithErrorDisplay } from "./messages.js";
import { uploadFile } from "./uploads.js";

export const JOB_KEY = "job";
const POLL_SECONDS = 0.3;

// Uploads each File among the values of `request`, the body of POST /builds. Returns the job once it is done.
export function runJob(request) {
  return runExclusively(async () => {
    const body = { ...request };
    for (const [field, value] of Object.entries(request)) {
      if (value instanceof File) body[field] = await uploadWithProgress(value);
    }
    const { id } = await postJson("builds", body);
    const savedJob = { id, fileName: request.data.name };
    localStorage.setItem(JOB_KEY, JSON.stringify(savedJob));
    return waitForJob(savedJob);
  });
}

// Returns the job of an earlier page load once it is done, or undefined if there is none.
export async function resumeJob() {
  const savedJob = JSON.parse(localStorage.getItem(JOB_KEY));
  if (savedJob && getElement("job").hidden) return runExclusively(() => waitForJob(savedJob));
}

async function runExclusively(task) {
  const jobElement = getElement("job");
  if (!jobElement.hidden) throw new Error("Wait for the running job, or cancel it.");
  jobElement.hidden = false;
  try {
    return await task();
  } finally {
    jobElement.hidden = true;
  }
}

async function uploadWithProgress(file) {
  const controller = new AbortController();
  const cancelUpload = () => controller.abort(new Error("The upload was cancelled."));
  window.onbeforeunload = (event) => event.preventDefault(); // after a reload, the file must be chosen again
  try {
    return await uploadFile(file, controller.signal, (status) => showProgress(file.name, status, cancelUpload));
  } finally {
    window.onbeforeunload = null;
  }
}

async function waitForJob({ id, fileName }) {
  const cancelJob = wrapWithErrorDisplay(() => postJson(`jobs/${id}/cancel`));
  let job = { state: "queued", stage: "waiting" };
  try {
    while (["queued", "running"].includes(job.state)) {
      showProgress(fileName, job, cancelJob);
      job = await fetchJson(`jobs/${id}`, { query: { wait: POLL_SECONDS }, retryTimeout: Infinity });
    }
    if (job.state === "done" && !job.request.base) {
      await fetchBody(`indexes/${job.index}/file-name`, "text", { method: "PUT", query: { name: fileName } });
    }
  } catch (error) {
    if (error.status !== 401) forgetJob(id); // after HTTP 401, signing in resumes the job
    throw error;
  }
  forgetJob(id);
  if (job.state !== "done") throw new Error(job.error?.detail ?? "The job was cancelled.");
  return job;
}

// Another tab may have saved a later job.
function forgetJob(id) {
  if (JSON.parse(localStorage.getItem(JOB_KEY))?.id === id) localStorage.removeItem(JOB_KEY);
}

function showProgress(fileName, { stage, progress }, onCancel) {
  getElement("stage").textContent = `${fileName}: ${stage}`;
  const progressBar = getElement("progress");
  if (progress) progressBar.value = progress;
  else progressBar.removeAttribute("value"); // makes the bar indeterminate
  getElement("cancel").onclick = onCancel;
}
