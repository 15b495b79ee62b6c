// For each device, a stacked bar for each stage, against what that device can give.
import { cardLabel } from './cards.js'
import { element, sizeText, timeText } from './dom.js'
import { goTo, nodeAt } from './graph.js'

const COLOURS = ['#4c8fd6', '#e0893a', '#3fa873', '#b274c9', '#c9ab2f', '#3fb0b8', '#d66c8f', '#8a7fe0']
const KINDS = {
  encode: 'Encode text',
  sample: 'Sample',
  decode: 'Decode',
  vae_encode: 'Encode picture',
  vision: 'Read picture',
  style: 'Style',
  upscale: 'Upscale',
  audio_encode: 'Encode sound'
}
const WAYS = { split: 'one at a time', sliced: 'in slices', spilled: 'in slices from RAM', banded: 'in bands', tiled: 'in tiles' }
const OTHER_PARTS = { working: 'Working memory', allowance: 'Safety margin', results: 'Earlier results' }

export function deviceName(id, machine) {
  const card = machine.gpus.find((each) => each.uuid === id)
  return card ? cardLabel(card, machine.gpus) : id === 'cpu' ? 'RAM' : id
}

/** A stage with no model, such as that of a large picture, goes by its node. */
export function stageName(stage) {
  return KINDS[stage.kind] ?? nodeAt(stage.node_id)?.title ?? stage.kind
}

/** `measured` holds the stages of a run's report. */
export function timeline(plan, machine, measured) {
  const ids = [...machine.gpus.map((card) => card.uuid), 'cpu']
  const charts = ids
    .filter((id) => plan.stages.some((stage) => stage.parts_mb[id]))
    .map((id) => chart(plan, id, deviceName(id, machine), measured))
  return charts.length ? [...charts, legend(plan, measured.length > 0)] : []
}

function chart(plan, device, name, measured) {
  const peak = (stage) => stage.peak_mb[device] ?? 0
  const taken = (stage) => {
    // A report has one entry for all of a node's text encoders. It belongs with the largest.
    const isSame = (other) => other.node_id === stage.node_id && other.kind === stage.kind
    const largest = plan.stages.filter(isSame).reduce((a, b) => (peak(b) > peak(a) ? b : a))
    return largest === stage ? measured.find(isSame)?.measured_mb[device] : undefined
  }
  const capacity = Math.max(...plan.stages.map((stage) => stage.parts_mb[device]?.budget ?? 0))
  const scale = Math.max(1, capacity, ...plan.stages.flatMap((stage) => [peak(stage), taken(stage) ?? 0]))
  return element(
    'section',
    { className: 'stagehand-chart', data: { device } },
    element('h4', {}, element('span', {}, name), element('span', {}, `${sizeText(capacity)} to use`)),
    plan.stages.map((stage) => row(plan, stage, device, scale, taken(stage)))
  )
}

function row(plan, stage, device, scale, taken) {
  const share = (mb) => `${(100 * mb) / scale}%`
  const parts = stage.parts_mb[device]
  const peak = stage.peak_mb[device] ?? 0
  const isOver = parts && peak > parts.budget
  const segments = segmentsOf(plan, parts).map(({ name, mb, ...look }) =>
    element('span', {
      ...look,
      title: `${name}: ${sizeText(mb)}`,
      style: { ...look.style, width: share(mb) }
    })
  )
  const mark = (className, title, mb) => element('i', { className, title, style: { left: share(mb) } })
  const own = plan.components.find((each) => each.id === stage.components[0])
  const isComputing = own?.device === device
  const isOneOfSeveral = plan.stages.some((other) => other.kind === stage.kind && other.components[0] !== own?.id)
  const notes = [
    isComputing && stage.seconds != null && `about ${timeText(stage.seconds)}`,
    isComputing && WAYS[stage.way],
    isComputing && stage.streamed_mb > 0 && `fetches ${sizeText(stage.streamed_mb)} as needed`,
    stage.estimate === 'unknown' && 'size unknown',
    isOneOfSeveral && own && componentName(plan, own)
  ]
  const figure = sizeText(peak) + (taken === undefined ? '' : `, took ${sizeText(taken)}`)
  return element(
    'button',
    {
      type: 'button',
      className: 'stagehand-stage',
      title: stage.title,
      on: { click: () => goTo(stage.node_id) }
    },
    element(
      'span',
      {},
      stageName(stage),
      element('small', {}, notes.filter(Boolean).join(', '))
    ),
    element('span', { className: isOver && 'stagehand-over' }, figure),
    element(
      'span',
      { className: 'stagehand-bar' },
      segments,
      parts?.budget < scale && mark('stagehand-limit', `At most ${sizeText(parts.budget)}`, parts.budget),
      taken !== undefined && mark('stagehand-measured', `Measured: ${sizeText(taken)}`, taken)
    )
  )
}

function segmentsOf(plan, parts) {
  const weights = Object.entries(parts?.weights ?? {}).map(([id, mb]) => {
    const index = plan.components.findIndex((each) => [each.id, `${each.id}:file`].includes(id))
    return { name: plan.components[index]?.title ?? id, mb, style: { background: colour(index) } }
  })
  const others = Object.entries(OTHER_PARTS).map(([key, name]) => {
    return { name, mb: parts?.[key], className: `stagehand-${key}` }
  })
  return [...weights, ...others].filter((each) => each.mb > 0)
}

export function colour(componentIndex) {
  return COLOURS.at(componentIndex % COLOURS.length)
}

function legend(plan, hasMeasured) {
  const entry = (text, look) => element('li', { title: text }, element('i', look), text)
  return element(
    'ul',
    { className: 'stagehand-legend' },
    plan.components.map((each, index) =>
      entry(componentName(plan, each), { style: { background: colour(index) } })
    ),
    Object.entries(OTHER_PARTS).map(([key, name]) => entry(name, { className: `stagehand-${key}` })),
    hasMeasured && entry('Measured peak', { className: 'stagehand-measured' })
  )
}

/** A checkpoint's three roles share one title. */
export function componentName(plan, component) {
  const isShared = plan.components.some((other) => other !== component && other.title === component.title)
  const name = component.title.replaceAll('.safetensors', '')
  return isShared ? `${component.role.replace('_', ' ')} of ${name}` : name
}
