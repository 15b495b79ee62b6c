// Planning for hardware that the user does not have.
import { element, note, select } from './dom.js'

// What an idle desktop is taken to use.
const SYSTEM_RAM_MB = 3072
const NO_CARD = 'No GPU'
const APPLE = 'Apple silicon'
// GiB and compute capability, which settles the dtypes.
const CARDS = {
  'GTX 1650': [4, '7.5'],
  'RTX 2060': [6, '7.5'],
  'RTX 3060': [12, '8.6'],
  'RTX 3070': [8, '8.6'],
  'RTX 3090': [24, '8.6'],
  'RTX 4060': [8, '8.9'],
  'RTX 4070': [12, '8.9'],
  'RTX 4080': [16, '8.9'],
  'RTX 4090': [24, '8.9'],
  'RTX 5070': [12, '12.0'],
  'RTX 5080': [16, '12.0'],
  'RTX 5090': [32, '12.0'],
  A100: [80, '8.0'],
  H100: [80, '9.0']
}

/** The chosen card stands in for the main one under its UUID, so the workflow's settings still find it. */
export function describedMachine({ card, vramGb, ramGb }, live) {
  const total_mb = ramGb * 1024
  const host = { total_mb, available_mb: Math.max(total_mb - SYSTEM_RAM_MB, total_mb / 2) }
  if (card === NO_CARD) return { gpus: [], host }
  const main = live.gpus.find((each) => each.main)
  const chosen = { uuid: main?.uuid ?? 'GPU-0000', name: card, main: true }
  if (card === APPLE) {
    const memory = { total_mb, free_mb: host.available_mb, unified_memory: true }
    return { gpus: [{ ...chosen, device: 'mps', ...memory }], host }
  }
  const device = main?.device.startsWith('cuda') ? main.device : 'cuda:0'
  const memory = { total_mb: vramGb * 1024, free_mb: vramGb * 1024, compute_capability: CARDS[card][1] }
  const others = live.gpus.filter((each) => each !== main && each.device?.startsWith('cuda'))
  return { gpus: [{ ...chosen, device, ...memory }, ...others], host }
}

/** It is made once and changes only itself, so a field keeps the focus while plans come and go. */
export function whatIfForm(liveRamGb, change) {
  const names = [...Object.keys(CARDS), APPLE, NO_CARD]
  const options = [['', 'This machine'], ...names.map((name) => [name, name])]
  const sizes = element('div', { className: 'stagehand-form' })
  let choice = null
  const size = (label, key) => {
    const input = ({ target }) => target.checkValidity() && change((choice = { ...choice, [key]: target.valueAsNumber }))
    const on = { input, change: ({ target }) => target.reportValidity() }
    const limits = { type: 'number', required: true, min: 0.25, max: 4096, step: 'any' }
    return element('label', {}, label, element('input', { ...limits, value: choice[key], on }))
  }
  const pick = (card) => {
    choice = card ? { card, vramGb: CARDS[card]?.[0], ramGb: choice?.ramGb ?? liveRamGb() } : null
    const remark = note('For an idle card, with up to 3 GiB of RAM in use.')
    const fields = choice ? [choice.vramGb && size('VRAM, GiB', 'vramGb'), size('RAM, GiB', 'ramGb'), remark] : []
    sizes.replaceChildren(...fields.filter(Boolean))
    change(choice)
  }
  const cards = element('label', {}, 'What if', select('What if', options, '', pick))
  return element('div', { className: 'stagehand-form' }, cards, sizes)
}
