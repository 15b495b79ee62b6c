// A VRAM Config's presets. Only its eight widgets are saved; the preset is read back from them.
import { after, edit, setValue, unsaved, widgetOf } from './graph.js'

const STAGES = ['offload', 'onload', 'preparing', 'computation']
const CUSTOM = 'Custom'
const AUTO = ['auto', 'auto', 'auto', 'auto']
const BALANCED = ['cpu', 'cpu', 'cuda', 'cuda']
const LOW_VRAM = ['cpu', 'cpu', 'cpu', 'cuda']
const FP8 = 'float8_e4m3fn'
// Devices, then dtypes, in the order of the stages.
const PRESETS = {
  Automatic: [AUTO, AUTO],
  'Keep on GPU': [['cuda', 'cuda', 'cuda', 'cuda'], AUTO],
  Balanced: [BALANCED, AUTO],
  'Low VRAM': [LOW_VRAM, AUTO],
  'Low VRAM fp8': [LOW_VRAM, [FP8, FP8, FP8, 'auto']],
  'Low RAM': [['disk', 'disk', 'cuda', 'cuda'], AUTO],
  'DiffSynth defaults': [BALANCED, STAGES.map(() => 'bfloat16')]
}

/** The card that a value of computation_device stands for. */
function cardOf(value) {
  return ['auto', 'cpu'].includes(value) ? 'cuda' : value
}

/** A preset says where weights wait. Which card computes is the user's choice, and stays. */
function settingsOf(node, preset) {
  const card = cardOf(widgetOf(node, 'computation_device').value)
  const [devices, dtypes] = PRESETS[preset]
  return STAGES.flatMap((stage, index) => {
    const isCard = devices[index] === 'cuda' || (stage === 'computation' && card !== 'cuda')
    return [
      [widgetOf(node, `${stage}_device`), isCard ? card : devices[index]],
      [widgetOf(node, `${stage}_dtype`), dtypes[index]]
    ]
  })
}

/** Returns the function that brings the widget up to date. */
export function addPresets(node) {
  const names = Object.keys(PRESETS)
  const computation = widgetOf(node, 'computation_device')
  let card = null
  const show = () => {
    const isSet = (preset) => settingsOf(node, preset).every(([each, value]) => each.value === value)
    widget.value = names.find(isSet) ?? CUSTOM
    card = cardOf(computation.value)
  }
  const apply = (preset) => {
    if (preset in PRESETS) edit(() => settingsOf(node, preset).forEach((setting) => setValue(...setting)))
    show()
  }
  const widget = unsaved(node.addWidget('combo', 'preset', CUSTOM, apply, { values: [...names, CUSTOM] }))
  widget.tooltip = 'Fills the eight settings above.'
  // Weights that waited on the card which computed go along to the new one.
  after(computation, 'callback', () => {
    const holding = STAGES.slice(0, -1).map((stage) => widgetOf(node, `${stage}_device`))
    for (const each of holding.filter(({ value }) => value === card)) each.value = cardOf(computation.value)
  })
  for (const [each] of settingsOf(node, 'Automatic')) after(each, 'callback', show)
  return show
}
