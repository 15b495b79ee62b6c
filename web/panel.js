// The sidebar panel. Each section is drawn again when the part of the state that it shows changes.
import { applyAdvice, runAnyway, wayOut } from './actions.js'
import { cardLabel, foreignCards, localCards, remap, withCardNames } from './cards.js'
import { convertBack, convertWorkflow } from './convert.js'
import { gauges, models } from './details.js'
import { button, count, element, fold, heading, note, select, sizeText, timeText } from './dom.js'
import { allNodes, goTo, isOurs, nodeAt, runText } from './graph.js'
import { planSoon, readMachine } from './planning.js'
import { progress } from './progress.js'
import { selfCheck } from './self_check.js'
import { state, subscribe, update, usesStagehand } from './state.js'
import { deviceName, stageName, timeline } from './timeline.js'
import { whatIfForm } from './what_if.js'

const POLL_MS = 2000
const STATUS = {
  planning: 'Planning…',
  none: 'No plan',
  away: 'ComfyUI is not answering',
  empty: 'Nothing to plan',
  fits: 'Fits',
  tight: 'Just fits',
  unknown: 'Not known to fit',
  unlikely: 'Unlikely to fit',
  blocked: 'Cannot run',
  'restart-required': 'Needs a restart'
}

const BOUNDS = { compute: 'computing', bus: 'copying weights to the card', disk: 'reading files' }
const RATES = { measured: "by this machine's measured speed", published: "by the card's published figures" }

const sections = []
const whatIf = whatIfForm(
  () => Math.round((state.machine?.host.total_mb ?? 16384) / 1024),
  (choice) => {
    update({ whatIf: choice })
    planSoon({ again: true, byRequest: true })
  }
)
const panel = element(
  'div',
  { className: 'stagehand-panel' },
  section(verdict, 'plan', 'error', 'isPlanning', 'isWaiting', 'isAway'),
  section(running, 'running'),
  section(blockers, 'plan'),
  section(advice, 'plan', 'isAdvising'),
  section(remapping, 'plan'),
  section(stages, 'plan', 'run'),
  whatIf,
  section(warnings, 'plan'),
  section(components, 'plan'),
  fold('machine', 'This machine', [section(memory, 'machine'), selfCheck()]),
  section(conversion, 'plan', 'remarks')
)
let watching = null

function section(draw, ...keys) {
  const view = element('div', { className: `stagehand-section stagehand-${draw.name}` })
  sections.push({ draw, keys, view })
  return view
}

subscribe((changes) => {
  for (const { keys, draw, view } of state.isPanelOpen ? sections : []) {
    if ('isPanelOpen' in changes || keys.some((key) => key in changes)) {
      view.replaceChildren(...[draw()].flat(Infinity).filter(Boolean))
    }
  }
})

/** The editor calls this on each of its own redraws. */
export function showPanel(container) {
  if (panel.parentNode !== container) container.append(panel)
  if (watching) return
  watching = setInterval(() => panel.isConnected || hidePanel(), POLL_MS)
  update({ isPanelOpen: true })
  readMachine()
  planSoon({ again: true })
}

/** The container is shared with other packs' panels. */
export function hidePanel() {
  clearInterval(watching)
  watching = null
  panel.remove()
  update({ isPanelOpen: false })
}

function shown() {
  return state.imagined ?? { machine: state.machine, plan: state.plan }
}

function statusOf(plan) {
  if (state.isAway) return 'away'
  if (state.isPlanning) return 'planning'
  if (!plan?.valid) return plan?.status ?? 'none'
  return plan.stages.length || plan.verdict !== 'fits' ? plan.verdict : 'empty'
}

function verdict() {
  const plan = state.isPlanning ? null : shown().plan
  const status = statusOf(plan)
  const place = plan && state.imagined && ` on ${state.imagined.machine.gpus[0]?.name ?? 'the CPU'}`
  const isTimed = plan?.seconds != null
  const title = isTimed ? `The time is ${RATES[plan.rates]}, and is mostly ${BOUNDS[plan.bound]}.` : ''
  return [
    element(
      'div',
      { className: 'stagehand-status', data: { status } },
      element('strong', { role: 'status', title }, STATUS[status], place, isTimed && `, about ${timeText(plan.seconds)}`),
      button('Plan again', () => planSoon({ again: true, byRequest: true }))
    ),
    state.isAway && note('Start it again, and the plan will come back by itself.'),
    state.error && note(state.error),
    state.isWaiting && note('A node here uploads a file whenever the graph is read, so plans wait for you.')
  ]
}

function running() {
  return state.running && state.machine && progress(state.running, state.plan, state.machine)
}

function blockers() {
  const { plan } = shown()
  const entry = (each) => finding('blocker', wayOut(plan, each).nodeId, each.message)
  return [plan?.blockers.map(entry), !state.imagined && plan?.forceable && button('Run anyway', runAnyway)]
}

function advice() {
  const entry = ({ message, changes }) =>
    element(
      'div',
      { className: 'stagehand-tip' },
      element('span', {}, message),
      button('Apply', () => applyAdvice(changes))
    )
  return [shown().plan?.advice.map(entry), state.isAdvising && note('Looking for what to change…')]
}

function remapping() {
  const foreign = [...foreignCards()]
  if (!foreign.length) return []
  const local = localCards().filter((card) => card.device)
  const options = [...local.map((card) => [card.uuid, cardLabel(card)]), ['cuda', 'The main device']]
  const chosen = new Map(
    foreign.map(([uuid], index) => [uuid, options[Math.min(index, options.length - 1)][0]])
  )
  const choice = ([uuid, name]) =>
    element(
      'label',
      { title: uuid },
      name,
      select(name, options, chosen.get(uuid), (to) => chosen.set(uuid, to))
    )
  return [
    heading('Cards from another machine'),
    element(
      'div',
      { className: 'stagehand-form' },
      foreign.map(choice),
      button('Remap', () => remap(chosen))
    )
  ]
}

function finding(kind, nodeId, message) {
  const title = nodeId != null && nodeAt(nodeId)?.title
  const place = title && element('small', {}, `${title} (${nodeId})`)
  const properties = { className: `stagehand-finding stagehand-${kind}`, disabled: !title }
  return button([place, withCardNames(message)], () => goTo(nodeId), properties)
}

function warnings() {
  const found = shown().plan?.warnings ?? []
  const entries = found.map((each) => finding('warning', each.node_id, each.message))
  return found.length && fold('warnings', count(found.length, 'warning'), entries)
}

function stages() {
  const { plan, machine } = shown()
  if (!plan?.components.length || !plan.stages.length) return []
  const { prompt, report } = (!state.imagined && state.run) || {}
  const isSameNode = ({ node_id }) => !prompt || prompt[node_id]?.class_type === state.prompt[node_id]?.class_type
  const measured = report?.stages.filter(isSameNode) ?? []
  const hasChanged = measured.length && prompt && runText(prompt) !== runText(state.prompt)
  return [
    heading('Memory timeline'),
    timeline(plan, machine, measured),
    measured.map((stage) => troubles(stage).map((text) => finding('warning', stage.node_id, text))),
    hasChanged && note('The graph has changed since the measured run.')
  ]
}

function troubles(stage) {
  const overrun = ([device, mb]) =>
    `${stageName(stage)} went ${sizeText(mb)} over the limit for ${deviceName(device, state.machine)}. ` +
    'Raise it in the VRAM Limit, or choose a smaller size.'
  return [...Object.entries(stage.overrun_mb).map(overrun), stage.crawl].filter(Boolean)
}

function components() {
  const { plan, machine } = shown()
  return plan?.components.length && fold('models', 'Where the models wait', models(plan, machine))
}

function memory() {
  return state.machine && gauges(state.machine)
}

function conversion() {
  const hasStock = !usesStagehand() || (state.plan?.components.length && !state.plan.summary.staged)
  const remarks = state.plan?.skipped ?? state.remarks
  return [
    remarks.length && heading('On conversion'),
    remarks.map((each) => finding('skipped', each.node_id, each.reason)),
    hasStock && !state.plan?.skipped && button('Convert to Stagehand', convertWorkflow),
    allNodes().some((node) => isOurs(node.comfyClass)) && button('Convert back to stock', convertBack)
  ]
}
