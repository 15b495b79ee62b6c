// A VRAM Config's presets. Only its eight widgets are saved; the preset is read back from them.
import { after, edit, setValue, unsaved, widgetOf } from './graph.js'

const STAGES = ['offload', 'onload', 'preparing', 'computation']
const CUSTOM = 'Custom'
const AUTO = ['auto', 'auto', 'auto', 'auto']
const FP8 = 'float8_e4m3fn'
// Devices, then dtypes, in the order of the stages.
const PRESETS = {
  Automatic: [AUTO, AUTO],
  'Keep on GPU': [['cuda', 'cuda', 'cuda', 'cuda'], AUTO],
  Balanced: [['cpu', 'cpu', 'cuda', 'cuda'], AUTO],
  'Low VRAM': [['cpu', 'cpu', 'cpu', 'cuda'], AUTO],
  'Low VRAM fp8': [
    ['cpu', 'cpu', 'cpu', 'cuda'],
    [FP8, FP8, FP8, 'auto']
  ],
  'Low RAM': [['disk', 'disk', 'cuda', 'cuda'], AUTO]
}

function settingsOf(node, preset) {
  const [devices, dtypes] = PRESETS[preset]
  return STAGES.flatMap((stage, index) => [
    [widgetOf(node, `${stage}_device`), devices[index]],
    [widgetOf(node, `${stage}_dtype`), dtypes[index]]
  ])
}

/** Returns the function that brings the widget up to date. */
export function addPresets(node) {
  const names = Object.keys(PRESETS)
  const apply = (preset) => edit(() => settingsOf(node, preset).forEach((setting) => setValue(...setting)))
  const widget = unsaved(node.addWidget('combo', 'preset', CUSTOM, apply, { values: names }))
  widget.tooltip = 'Fills the eight settings above.'
  const show = () => {
    const isSet = (preset) => settingsOf(node, preset).every(([each, value]) => each.value === value)
    widget.value = names.find(isSet) ?? CUSTOM
  }
  for (const [each] of settingsOf(node, 'Automatic')) after(each, 'callback', show)
  return show
}
