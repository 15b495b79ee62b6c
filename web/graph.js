// Finding nodes in the open workflow, subgraphs included.
import { app } from '../../scripts/app.js'

const SEED = /^(noise_)?seed$/

export function activeWorkflow() {
  return app.extensionManager.workflow?.activeWorkflow ?? null
}

export function rootGraph() {
  return app.rootGraph ?? app.graph
}

export function allNodes(graph = rootGraph(), seen = new Set()) {
  if (!graph || seen.has(graph)) return []
  seen.add(graph)
  return graph.nodes.flatMap((node) => [node, ...allNodes(node.subgraph ?? null, seen)])
}

export function isOurs(classType) {
  return String(classType).startsWith('Stagehand')
}

export function widgetOf(node, name) {
  return node.widgets?.find((widget) => widget.name === name)
}

/** A plan names a node in a subgraph by its path, such as 57:30. */
export function nodeAt(path) {
  let node = { subgraph: rootGraph() }
  for (const id of String(path).split(':')) node = node?.subgraph?.getNodeById(id)
  return node
}

/** What Run would send. The editor gives a node that it lacks no class, and the plan should name it. */
export async function currentPrompt() {
  const { output } = await app.graphToPrompt()
  for (const [path, node] of Object.entries(output)) node.class_type ??= String(nodeAt(path)?.type)
  return output
}

/** Equal for prompts that differ only in seeds and titles. */
export function runText(prompt) {
  const texts = Object.entries(prompt).map(([id, { class_type, inputs }]) => {
    const settings = Object.entries(inputs).filter(([name]) => !SEED.test(name))
    return JSON.stringify([id, class_type, settings.sort()])
  })
  return texts.sort().join()
}

/** Changes whenever the prompt does, but for seeds. Unlike the prompt, it is cheap and has no side effects. */
export function graphOutline() {
  const nodes = allNodes()
  const links = [...new Set(nodes.map((node) => node.graph))].flatMap((graph) => [...graph.links.values()])
  const isSent = (widget) => widget.options?.serialize !== false && !SEED.test(widget.name)
  return JSON.stringify([
    nodes.map(({ id, type, title, mode, widgets }) => [id, type, title, mode, widgets?.filter(isSent).map(valueText)]),
    links.map((link) => [link.origin_id, link.origin_slot, link.target_id, link.target_slot])
  ])
}

function valueText(widget) {
  try {
    return JSON.stringify(widget.value)
  } catch {
    return null // another pack's value may hold its node
  }
}

export function frames(count) {
  return new Promise((done) => requestAnimationFrame(() => done(count > 1 && frames(count - 1))))
}

export async function goTo(path) {
  const node = nodeAt(path)
  if (!node) return
  if (app.canvas.graph !== node.graph) {
    app.canvas.subgraph = node.graph.isRootGraph ? undefined : node.graph
    app.canvas.setGraph(node.graph)
    // The editor restores that graph's own view first.
    await frames(2)
  }
  app.canvas.selectNode(node)
  app.canvas.animateToBounds(node.boundingRect, { zoom: 0.3 })
}

/** Makes what `change` does one step of the undo history. */
export function edit(change) {
  app.canvas.emitBeforeChange()
  try {
    change()
  } finally {
    app.canvas.emitAfterChange()
    app.canvas.setDirty(true, true)
  }
}

export function setValue(widget, value) {
  widget.value = value
  widget.callback?.(value)
}

/** Runs `action` after the callback that `owner` already has. */
export function after(owner, name, action) {
  const earlier = owner[name]
  owner[name] = function (...args) {
    const result = earlier?.apply(this, args)
    action()
    return result
  }
}

export function growToFit(node) {
  node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])])
}

/** For a widget that is neither saved nor sent. It must come last, because values are saved by position. */
export function unsaved(widget) {
  widget.serialize = widget.options.serialize = false
  return widget
}

export function setHidden(node, widget, hidden) {
  if (hidden === !!widget.hidden) return
  widget.hidden = widget.options.hidden = hidden
  // Older editors would leave a gap.
  if (hidden) widget.computeSize = () => [0, -4]
  else delete widget.computeSize
  // Under Nodes 2.0 they only notice a change to the list of widgets.
  if (window.LiteGraph.vueNodesMode && Object.hasOwn(widget, 'hidden')) node.widgets.push(node.widgets.pop())
}
