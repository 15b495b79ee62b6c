// Keeping the plan that of the graph on screen.
import { activeWorkflow, allNodes, currentPrompt, graphOutline, runText } from './graph.js'
import { ServerAway, server } from './server.js'
import { managesAll, state, update, usesStagehand } from './state.js'
import { describedMachine } from './what_if.js'

const LOOK_MS = 200
const SETTLE_MS = 300
const POLL_MS = 2000
const MAX_ROUNDS = 8
const NO_PLAN = { prompt: null, plan: null, imagined: null, error: null, isAdvising: false }

let outline = null
let wanted = {} // options of the requests that no plan has answered yet
let planned = null // the graph whose plan and advice are whole
let timer = null
let underWay = null

/** The editor has no event for every way of changing a graph, and each version adds ways. So this looks. */
export function followGraph() {
  setInterval(look, LOOK_MS)
  setInterval(() => (state.isPanelOpen || state.isAway) && !document.hidden && readMachine(), POLL_MS)
  readMachine()
}

export function look() {
  if (state.workflow !== activeWorkflow()) {
    update({ workflow: activeWorkflow(), remarks: [] })
    forgetPlan()
  }
  const now = state.isPanelOpen || usesStagehand() ? graphOutline() : null
  if (outline !== (outline = now)) planSoon()
}

export function forgetPlan() {
  update(NO_PLAN)
  planSoon({ again: true })
}

export async function readMachine() {
  try {
    const wasAway = state.isAway
    update({ machine: await server.machine() })
    if (wasAway) {
      update({ isAway: false })
      planSoon({ again: true })
    }
  } catch (error) {
    if (error instanceof ServerAway && !state.isAway) update({ ...NO_PLAN, isAway: true })
  }
}

/** The server analyzes in turn, so an outdated request is abandoned. It keeps what it has traced. */
export function planSoon(options) {
  wanted = { ...wanted, ...options }
  underWay?.abort()
  clearTimeout(timer)
  const { signal } = (underWay = new AbortController())
  timer = setTimeout(() => plan(signal).catch((error) => signal.aborted || fail(error)), SETTLE_MS)
  update({ isPlanning: true })
}

function fail(error) {
  const isAway = error instanceof ServerAway
  planned = null
  update({ ...NO_PLAN, error: isAway ? null : error.message, isAway, isPlanning: false })
}

async function plan(signal) {
  const show = (changes) => {
    signal.throwIfAborted()
    update({ isPlanning: false, ...changes })
  }
  const isWaiting = !wanted.byRequest && uploadsWhenRead()
  if (isWaiting || !(state.isPanelOpen || usesStagehand())) {
    planned = null
    return show({ ...NO_PLAN, isWaiting })
  }
  const prompt = await currentPrompt()
  signal.throwIfAborted()
  // Messages have the nodes' titles.
  const text = runText(prompt) + Object.values(prompt).map((node) => node._meta?.title)
  if (!wanted.again && text === planned) return show({})
  planned = null
  update({ machine: await server.machine() })
  const machine = state.whatIf && describedMachine(state.whatIf, state.machine)
  const live = await finishedPlan({ prompt, advice: false }, signal)
  const imagined = machine && { machine, plan: await finishedPlan({ prompt, machine, advice: false }, signal) }
  // Advice takes a plan for each try, so the verdict does not wait for it. The banner has a refusal's.
  const shown = imagined ?? { plan: live }
  const toAdvise = [
    state.isPanelOpen && mayHaveAdvice(shown.plan, machine || state.machine) && shown,
    live.forceable && (imagined || !state.isPanelOpen) && { plan: live }
  ].filter(Boolean)
  show({ ...NO_PLAN, prompt, plan: live, imagined, isWaiting, isAway: false, isAdvising: toAdvise.length > 0 })
  wanted = {}
  for (const each of toAdvise) {
    // The search also tells of idle cards.
    await finishedPlan({ prompt, machine: each.machine }, signal, ({ advice, warnings }) => {
      Object.assign(each.plan, { advice, warnings })
      show({ plan: live })
    })
  }
  show({ isAdvising: false })
  planned = text
}

function mayHaveAdvice(plan, machine) {
  const isSlowed = plan.stages.some((stage) => stage.streamed_mb && stage.bound && stage.bound !== 'compute')
  return plan.verdict !== 'fits' || isSlowed || machine.gpus.length > 1
}

/** An analysis that runs out of time keeps its traces, so asking again takes it further. */
async function finishedPlan(request, signal, showEach) {
  for (let round = 1; ; round++) {
    const plan = await server.plan({ ...request, convert: managesAll() }, signal)
    showEach?.(plan)
    if (round === MAX_ROUNDS || !plan.warnings.some((each) => each.code === 'out_of_time')) return plan
  }
}

/** A webcam, painter or 3D node uploads its picture each time that the graph is turned into a prompt. */
function uploadsWhenRead() {
  const widgets = allNodes().flatMap((node) => node.widgets ?? [])
  return widgets.some((widget) => widget.serializeValue?.constructor.name === 'AsyncFunction')
}
