// The cards that a workflow names, and those that this machine has.
import { allNodes, edit, isOurs, setValue } from './graph.js'
import { state } from './state.js'

// In a node's properties, so that another machine can say which card a UUID was.
const SAVED_NAMES = 'card_names'
// One or two digits alone are a card's number.
const UUID = /^(?!\d{1,2}$)(gpu-)?[0-9a-f][0-9a-f-]*$/i
const WORD = /[^\s,;"']+/g
const OVERRIDE_DEVICE = /(?<=^[^#\n]*=[ \t"']*)[^\s,;"'=]+(?=[\s,;"']*?$)/gm

const digits = (uuid) => uuid.toLowerCase().replace(/^gpu|-/g, '')

export function localCards() {
  return state.machine?.gpus ?? []
}

/** As on the server, the start of a UUID is enough. */
export function cardNamed(value, cards = localCards()) {
  const exact = cards.find((card) => card.uuid === value)
  return (
    exact ?? (UUID.test(value) ? cards.find((card) => digits(card.uuid).startsWith(digits(value))) : null)
  )
}

/** Also by the words for the main card. */
export function cardMeant(word) {
  return /^(cuda|main|gpu)$/i.test(word) ? localCards().find((card) => card.main) : cardNamed(word)
}

/** The server knows cards by their UUIDs, and users by their names. */
export function withCardNames(message) {
  let text = message
  for (const card of localCards()) text = text.replaceAll(`${card.uuid} (${card.name})`, () => cardLabel(card))
  for (const [uuid, name] of foreignCards()) text = text.replaceAll(`is ${uuid},`, () => `is ${name},`)
  return text
}

export function cardLabel(card, cards = localCards()) {
  const hasTwin = cards.some((other) => other !== card && other.name === card.name)
  const name =
    card.name.replace(/^NVIDIA (GeForce )?/, '') + (hasTwin ? ` (${digits(card.uuid).slice(0, 4)})` : '')
  return card.device ? name : `${name} (hidden)`
}

export function deviceLabel(value, node) {
  const card = cardNamed(value)
  if (card) return cardLabel(card)
  return state.machine && UUID.test(value) ? `${savedName(value, node)} (not here)` : value
}

function savedName(uuid, node) {
  return String(node.properties?.[SAVED_NAMES]?.[uuid] ?? uuid)
}

export function wordsOf(text) {
  return String(text).match(WORD) ?? []
}

/** Each widget that can name cards, with the pattern that finds the names in its value. */
function cardWidgets(node) {
  return (node.widgets ?? []).flatMap((widget) => {
    if (typeof widget.value !== 'string' || widget.serialize === false) return []
    // A subgraph's node shows inner widgets under any name.
    if (node.subgraph) return /^gpu-[0-9a-f-]+$/i.test(widget.value) ? [[widget, WORD]] : []
    if (!isOurs(node.comfyClass)) return []
    if (widget.name === 'overrides') return [[widget, OVERRIDE_DEVICE]]
    return /devices?$/.test(widget.name) ? [[widget, WORD]] : []
  })
}

function uuidsIn(node) {
  const words = cardWidgets(node).flatMap(([widget, pattern]) => widget.value.match(pattern) ?? [])
  return words.filter((word) => UUID.test(word))
}

export function saveNames(node) {
  const names = uuidsIn(node).map((uuid) => [uuid, cardNamed(uuid)?.name ?? savedName(uuid, node)])
  if (names.length) node.properties[SAVED_NAMES] = Object.fromEntries(names)
  else delete node.properties[SAVED_NAMES]
}

/** From each UUID that this machine lacks to the best name for it. */
export function foreignCards() {
  const found = new Map()
  for (const node of state.machine ? allNodes() : []) {
    for (const uuid of uuidsIn(node).filter((each) => !cardNamed(each))) {
      if ((found.get(uuid) ?? uuid) === uuid) found.set(uuid, savedName(uuid, node))
    }
  }
  return found
}

export function remap(replacements) {
  edit(() => {
    for (const [widget, pattern] of allNodes().flatMap(cardWidgets)) {
      // That list has its own word for the main device.
      const spelt = (word) => (word === 'cuda' && widget.name === 'primary_device' ? 'main' : word)
      const value = widget.value.replace(pattern, (word) => spelt(replacements.get(word)) ?? word)
      if (value !== widget.value) setValue(widget, value)
    }
  })
}
