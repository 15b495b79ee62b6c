// What the editor adds to Stagehand's nodes. None of it changes the inputs that are saved and sent.
import { cardLabel, cardMeant, deviceLabel, localCards, saveNames, wordsOf } from './cards.js'
import { element } from './dom.js'
import { after, allNodes, edit, growToFit, isOurs, setHidden, setValue, unsaved, widgetOf } from './graph.js'
import { addPresets } from './presets.js'

const ROW_HEIGHT = 22
const updaters = new WeakMap()

export function equip(node) {
  if (!isOurs(node.comfyClass)) return
  const widgets = node.widgets ?? []
  for (const widget of widgets.filter((each) => /devices?$|^overrides$/.test(each.name))) {
    after(widget, 'callback', () => saveNames(node))
  }
  const devices = widgets.filter((widget) => widget.name.endsWith('device'))
  const updates = devices.map((widget) => offerCards(node, widget))
  if (node.comfyClass === 'StagehandVRAMConfig') updates.push(addPresets(node))
  // The editor would round 0.25 to one decimal.
  for (const widget of widgets.filter((each) => each.name.endsWith('_gb'))) widget.options.precision = 2
  if (node.comfyClass === 'StagehandPolicy') updates.push(addEligibleCards(node))
  after(node, 'onConfigure', () => fold(node))
  if (node.comfyClass === 'StagehandTextEncode') {
    after(
      node,
      'onConnectionsChange',
      () => node.properties.folded && node.isOutputConnected(1) && unfold(node)
    )
  }
  const update = () => updates.forEach((each) => each())
  updaters.set(node, update)
  after(node, 'onConfigure', update)
  update()
}

export function updateWidgets() {
  for (const node of allNodes()) updaters.get(node)?.()
}

function offerCards(node, widget) {
  const words = [...widget.options.values]
  // The editor's menu takes its labels as HTML.
  widget.options.getOptionLabel = (value) => deviceLabel(String(value ?? ''), node).replace(/[<>&]/g, ' ')
  return () => {
    const values = [...words, ...localCards().map((card) => card.uuid)]
    if (String(values) !== String(widget.options.values)) widget.options.values = values
  }
}

/** Checkboxes over the saved text, in which empty means every card. */
function addEligibleCards(node) {
  const text = widgetOf(node, 'eligible_devices')
  const list = element('div', { className: 'stagehand-eligible', role: 'group', ariaLabel: 'Eligible cards' })
  const height = () => (list.children.length + 1) * ROW_HEIGHT
  const options = { getMinHeight: height, getMaxHeight: height, hideOnZoom: false }
  unsaved(node.addDOMWidget('eligible cards', 'stagehand-eligible', list, options))
  let shown = null

  const show = () => {
    const named = wordsOf(text.value)
    const visible = localCards().filter((card) => card.device)
    const rows = [
      ...visible.map((card) => {
        const checked = !named.length || named.some((word) => cardMeant(word) === card)
        return { value: card.uuid, label: cardLabel(card), checked }
      }),
      ...named
        .filter((word) => !visible.includes(cardMeant(word)))
        .map((word) => ({ value: word, label: deviceLabel(word, node), checked: true }))
    ]
    // A link needs its socket in view.
    setHidden(node, text, node.inputs.find((input) => input.name === text.name)?.link == null)
    if (shown === (shown = JSON.stringify(rows))) return
    const toggle = (row) => {
      const chosen = rows.filter((each) => each.checked !== (each === row)).map((each) => each.value)
      const isAll = String(chosen) === String(visible.map((card) => card.uuid))
      edit(() => setValue(text, isAll ? '' : chosen.join(',')))
    }
    const isLast = (row) => row.checked && rows.filter((each) => each.checked).length === 1
    list.replaceChildren(
      element('span', {}, rows.length ? 'eligible_devices' : 'eligible_devices: no GPU'),
      ...rows.map((row) => {
        const disabled = isLast(row) && visible.some((card) => card.uuid === row.value)
        const box = { type: 'checkbox', checked: row.checked, disabled, on: { change: () => toggle(row) } }
        return element('label', {}, element('input', box), row.label)
      })
    )
    growToFit(node)
  }
  after(text, 'callback', show)
  return show
}

/** A converted node keeps its size, because the widgets that it gained are hidden until they are asked for. */
function foldedWidgets(node) {
  const names = String(node.properties?.folded ?? '').split(' ')
  return (isOurs(node.comfyClass) && node.widgets?.filter((each) => names.includes(each.name))) || []
}

function fold(node) {
  // Folded, it holds one prompt, which may well be the negative one.
  if (node.properties?.folded) namePrompts(node, 'text', ['CONDITIONING', 'second prompt'])
  for (const widget of foldedWidgets(node)) setHidden(node, widget, true)
}

function namePrompts(node, text, outputs) {
  if (node.comfyClass !== 'StagehandTextEncode') return
  const widget = widgetOf(node, 'positive')
  widget.label = text
  if (widget.element) widget.element.placeholder = text
  node.outputs.forEach((output, index) => (output.label = output.localized_name = outputs[index]))
}

function unfold(node) {
  namePrompts(node, 'positive', ['positive', 'negative'])
  for (const widget of foldedWidgets(node)) setHidden(node, widget, false)
  delete node.properties.folded
  growToFit(node)
}

export function isFolded(node) {
  return foldedWidgets(node).length > 0
}

export function showAllSettings(nodes) {
  edit(() => nodes.filter(isFolded).forEach(unfold))
}
