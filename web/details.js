// What the panel keeps folded: where each model's weights are, and this machine's memory.
import { cardLabel } from './cards.js'
import { element, fold, note, sizeText } from './dom.js'
import { colour, componentName, deviceName } from './timeline.js'

// The words for each of a VRAM Config's stages, and what its name means.
const STAGES = {
  offload: ['Between turns', 'offload: where the weights wait while other models work, and between runs'],
  onload: ['During its turn', 'onload: where the weights wait while this model works'],
  preparing: ['As much as fits', 'preparing: where as many layers as fit are kept while this model works'],
  computation: ['Each layer', 'computation: where each layer runs']
}

export function models(plan, machine) {
  const placeOf = (stage, device) => {
    if (device === 'disk') return 'is read from disk as needed'
    if (stage === 'computation') return `runs on ${device === 'cpu' ? 'the CPU' : deviceName(device, machine)}`
    return device === 'cpu' ? 'waits in RAM' : `waits on ${deviceName(device, machine)}`
  }
  const line = ([stage, { device, dtype }]) =>
    note(`${STAGES[stage][0]}: ${placeOf(stage, device)}${dtype ? `, in ${dtype}` : ''}`, { title: STAGES[stage][1] })
  const entry = (each, index) => {
    const shares = Object.entries(each.devices ?? {}).map(([card, mb]) => `${sizeText(mb)} on ${deviceName(card, machine)}`)
    const content = [[each.reason, ...shares].map((text) => note(text)), Object.entries(each.stages).map(line)]
    const summary = `${sizeText(each.weights_mb)}: ${componentName(plan, each)}`
    return fold(`model ${each.id}`, summary, content, { style: { borderColor: colour(index) } })
  }
  return plan.components.map(entry)
}

export function gauges({ gpus, host }) {
  const ram = Math.min(host.total_mb, host.cgroup_limit_mb ?? Infinity)
  return [
    gpus.map((card) => gauge(cardLabel(card), card.total_mb, card.free_mb, card.reclaimable_mb)),
    gauge('RAM', ram, host.available_mb, host.reclaimable_mb)
  ]
}

function gauge(name, total, free, ours) {
  const isKnown = total != null && free != null
  const part = (className, title, mb) =>
    element('span', {
      className,
      title: `${title}: ${sizeText(mb)}`,
      style: { width: `${(100 * mb) / total}%` }
    })
  const used = isKnown && [
    part('stagehand-ours', 'Held by ComfyUI, which can give it up', ours ?? 0),
    part('stagehand-working', 'In other use', Math.max(0, total - free - (ours ?? 0)))
  ]
  return element(
    'div',
    { className: 'stagehand-gauge' },
    element('span', {}, name),
    element(
      'span',
      {},
      isKnown && `${sizeText(free)} free of `,
      total == null ? 'size unknown' : sizeText(total)
    ),
    element('span', { className: 'stagehand-bar' }, used)
  )
}
