// What the panel, the banner and the nodes show, kept up to date with the graph and the server.
import { app } from '../../scripts/app.js'
import { allNodes, currentPrompt, isOurs } from './graph.js'
import { server } from './server.js'
import { describedMachine } from './what_if.js'

export const MANAGE_ALL = 'Stagehand.ManageAllWorkflows'
const SETTLE_MS = 300
const MAX_ROUNDS = 8

export const state = {
  machine: null,
  prompt: null, // the graph that the plans are for
  plan: null, // on this machine
  whatIf: null, // the user's choice of hardware
  imagined: null, // the machine and plan for that choice
  run: null, // the last run's prompt and report
  skipped: [], // what the last conversion left
  error: null,
  isPlanning: false,
  isAdvising: false,
  isWaiting: false, // for the user to ask for a plan
  isPanelOpen: false
}

const listeners = []
let timer = null
let wanted = null
let underWay = null // the prompt that is being planned, and what abandons that

export function subscribe(listener) {
  listeners.push(listener)
}

export function update(changes) {
  Object.assign(state, changes)
  for (const listener of listeners) listener(changes)
}

export function managesAll() {
  return app.extensionManager.setting.get(MANAGE_ALL) === true
}

export function usesStagehand() {
  return managesAll() || allNodes().some((node) => isOurs(node.comfyClass))
}

export async function readMachine() {
  update({ machine: await server.machine() })
}

export function planSoon(options) {
  wanted = { ...wanted, ...options }
  clearTimeout(timer)
  timer = setTimeout(planWhileWanted, SETTLE_MS)
}

/** One request at a time, since the server analyzes in turn. One for an outdated graph is abandoned. */
async function planWhileWanted() {
  if (state.isPlanning || state.isAdvising) return abandonIfOutdated()
  while (wanted) {
    const options = wanted
    wanted = null
    try {
      await plan(options)
    } catch (error) {
      if (error.name === 'AbortError') wanted = { ...options, ...wanted, again: true }
      else update({ prompt: null, plan: null, imagined: null, error: error.message, isPlanning: !!wanted })
    }
  }
  underWay = null
  update({ isPlanning: false, isAdvising: false })
}

async function abandonIfOutdated() {
  const old = underWay
  if (!old || !wanted) return
  if (wanted.again || uploadsWhenRead() || !sameRun(await currentPrompt(), old.prompt)) old.controller.abort()
}

/** An analysis that runs out of time keeps its traces, so asking again takes it further. */
async function finishedPlan(request) {
  for (let round = 1; ; round++) {
    const plan = await server.plan({ ...request, convert: managesAll() }, underWay.controller.signal)
    if (round === MAX_ROUNDS || !plan.warnings.some((each) => each.code === 'out_of_time')) return plan
  }
}

async function plan({ again, byRequest }) {
  state.isPlanning = true
  const isWaiting = !byRequest && uploadsWhenRead()
  if (isWaiting || !(state.isPanelOpen || usesStagehand())) {
    return update({ prompt: null, plan: null, imagined: null, error: null, isWaiting })
  }
  const prompt = await currentPrompt()
  if (!again && sameRun(prompt, state.prompt)) return
  update({ isWaiting, isAdvising: false })
  await readMachine()
  const machine = state.whatIf && describedMachine(state.whatIf, state.machine)
  underWay = { prompt, controller: new AbortController() }
  const live = await finishedPlan({ prompt, advice: false })
  const imagined = machine && { machine, plan: await finishedPlan({ prompt, machine, advice: false }) }
  if (wanted) return (wanted = { again, byRequest, ...wanted })
  // Advice takes a plan for each try, so the verdict does not wait for it. Only the panel shows it.
  const shown = imagined?.plan ?? live
  const isSlowed = shown.stages.some((stage) => stage.streamed_mb && stage.bound && stage.bound !== 'compute')
  const hasOtherCards = (machine || state.machine)?.gpus.length > 1
  const isAdvising = state.isPanelOpen && (shown.verdict !== 'fits' || isSlowed || hasOtherCards)
  update({ prompt, plan: live, imagined, error: null, isPlanning: false, isAdvising })
  if (!isAdvising) return
  const { advice, warnings } = await finishedPlan({ prompt, machine })
  Object.assign(shown, { advice, warnings }) // the search also tells of idle cards
  update({ isAdvising: false })
}

/** A webcam, painter or 3D node uploads its picture each time that the graph is turned into a prompt. */
function uploadsWhenRead() {
  const widgets = allNodes().flatMap((node) => node.widgets ?? [])
  return widgets.some((widget) => widget.serializeValue?.constructor.name === 'AsyncFunction')
}

/** Seeds and titles change no plan. */
export function sameRun(first, second) {
  const text = (prompt) =>
    Object.entries(prompt ?? {})
      .map(([id, { class_type, inputs }]) => {
        const settings = Object.entries(inputs).filter(([name]) => !/^(noise_)?seed$/.test(name))
        return JSON.stringify([id, class_type, settings.sort()])
      })
      .sort()
      .join()
  return !!first && !!second && text(first) === text(second)
}

export async function noteRun(id) {
  if (!usesStagehand()) return
  // A run that came whole from the cache has no report, and the one before it still holds.
  const report = await server.report(id).catch(() => null)
  if (report) update({ run: { report, prompt: await promptOf(id) } })
}

/** The history gets a run a moment after its last event. */
async function promptOf(id) {
  for (let tries = 0; tries < 10; tries++) {
    const prompt = await server.promptOf(id).catch(() => null)
    if (prompt) return prompt
    await new Promise((done) => setTimeout(done, SETTLE_MS))
  }
  return {}
}
