// Every name from a file, a workflow or a driver reaches the page through `element`, as text.

export function element(tag, { className, style, data, on, ...properties } = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties)
  if (className) node.className = className
  Object.assign(node.style, style)
  Object.assign(node.dataset, data)
  for (const [type, listener] of Object.entries(on ?? {})) node.addEventListener(type, listener)
  node.append(...children.flat(Infinity).filter(Boolean))
  return node
}

export function button(text, click, properties = {}) {
  return element('button', { type: 'button', ...properties, on: { click } }, text)
}

export function select(label, options, value, change) {
  const choices = options.map(([key, text]) =>
    element('option', { value: key, selected: key === value }, text)
  )
  return element(
    'select',
    { ariaLabel: label, on: { change: (event) => change(event.target.value) } },
    choices
  )
}

const unfolded = new Set()

/** It stays open or shut under its `key` when it is drawn again. */
export function fold(key, summary, content, properties = {}) {
  const toggle = ({ target }) => (target.open ? unfolded.add(key) : unfolded.delete(key))
  const own = { ...properties, open: unfolded.has(key), on: { toggle } }
  return element('details', own, element('summary', {}, summary), content)
}

export function note(text, properties = {}) {
  return element('p', { className: 'stagehand-note', ...properties }, text)
}

export function heading(text) {
  return element('h3', {}, text)
}

export function sizeText(mb) {
  return mb >= 1024 ? `${(mb / 1024).toFixed(1)} GiB` : `${Math.round(mb)} MiB`
}

export function timeText(seconds) {
  if (seconds < 100) return `${Math.max(1, Math.round(seconds))} s`
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`
}

export function count(number, noun) {
  return `${number} ${noun}${number === 1 ? '' : 's'}`
}
