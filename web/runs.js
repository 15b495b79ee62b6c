// Which runs belong to which workflow, and what those of the open one measure.
import { api } from '../../scripts/api.js'
import { activeWorkflow, rootGraph } from './graph.js'
import { server } from './server.js'
import { state, subscribe, update, usesStagehand } from './state.js'

const STORAGE = 'Stagehand.Runs'
const KEPT_RUNS = 100 // as many as the server has reports of
const POLL_MS = 1000
const NO_GRAPH_ID = /^[0-]*$/

// Oldest first. After a reload the workflow is another object, which is known by its path and graph.
let runs = JSON.parse(sessionStorage.getItem(STORAGE) ?? '[]')
let executing = null // the prompt's id, and its node's steps
let readings = 0

export function followRuns() {
  api.addEventListener('promptQueued', ({ detail }) => usesStagehand() && findQueued(detail?.batchCount ?? 1))
  api.addEventListener('execution_start', ({ detail }) => (executing = { id: detail.prompt_id }))
  api.addEventListener('progress', ({ detail }) => noteStep(detail))
  for (const type of ['execution_success', 'execution_error', 'execution_interrupted', 'reconnected']) {
    api.addEventListener(type, () => {
      executing = null
      readRuns()
    })
  }
  subscribe((changes) => {
    if (!('workflow' in changes)) return
    update({ run: null, running: null })
    readRuns()
  })
  setInterval(() => executing && state.isPanelOpen && ownIds().includes(executing.id) && readRuns(), POLL_MS)
  addEventListener('pagehide', () => {
    const saved = runs.map(({ workflow, ...run }) => ({ ...run, path: workflow?.path ?? run.path }))
    sessionStorage.setItem(STORAGE, JSON.stringify(saved))
  })
}

/** Gives the function that makes runs those of the workflow which is open now. */
export function claimer() {
  const owner = { workflow: activeWorkflow(), graphId: rootGraph().id }
  return (ids) => {
    const fresh = ids.filter((id) => !runs.some((run) => run.id === id))
    runs = [...runs, ...fresh.map((id) => ({ id, ...owner }))].slice(-KEPT_RUNS)
    readRuns()
  }
}

/** The editor does not say which prompts it has queued, so they are those that no workflow has yet. */
async function findQueued(count) {
  const claim = claimer()
  claim(await server.ownPromptIds(count).catch(() => []))
}

function ownIds() {
  const { workflow } = state
  for (const run of runs.filter((each) => !each.workflow && each.path === workflow?.path)) {
    if (run.graphId === rootGraph().id || NO_GRAPH_ID.test(run.graphId)) run.workflow = workflow
  }
  return runs.filter((run) => workflow && run.workflow === workflow).map((run) => run.id)
}

function noteStep({ prompt_id, node, value, max }) {
  const earlier = executing?.id === prompt_id && executing.steps
  const now = performance.now() / 1000
  const first = earlier?.node === node && earlier.value < value ? earlier.first : { value, now }
  const secondsEach = value > first.value ? (now - first.now) / (value - first.value) : null
  executing = { id: prompt_id, steps: { node, value, max, first, secondsEach } }
}

async function readRuns() {
  const reading = ++readings
  const ids = ownIds()
  const found = ids.includes(executing?.id) ? await underWay(executing) : await lastRun(ids)
  if (reading === readings) update(found)
}

async function underWay({ id, steps }) {
  const report = await server.report(id).catch(() => null)
  return { running: { stage: report?.current, steps }, run: report && { report, prompt: null } }
}

/** A run that came whole from the cache has no report, and the one before it still holds. */
async function lastRun(ids) {
  for (const id of ids.reverse()) {
    const report = await server.report(id).catch(() => null)
    if (report) return { running: null, run: { report, prompt: await promptOf(id) } }
  }
  return { running: null, run: null }
}

/** The history gets a run a moment after its last event. */
async function promptOf(id) {
  for (let tries = 0; tries < 10; tries++) {
    const prompt = await server.promptOf(id).catch(() => null)
    if (prompt) return prompt
    await new Promise((done) => setTimeout(done, 300))
  }
  return null
}
