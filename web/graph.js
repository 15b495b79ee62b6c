// Finding nodes in the open workflow, subgraphs included.
import { app } from '../../scripts/app.js'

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

export async function goTo(path) {
  const node = nodeAt(path)
  if (!node) return
  if (app.canvas.graph !== node.graph) {
    app.canvas.subgraph = node.graph.isRootGraph ? undefined : node.graph
    app.canvas.setGraph(node.graph)
    // The editor restores that graph's own view first.
    await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))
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

export function setHidden(widget, hidden) {
  if (hidden === !!widget.hidden) return
  widget.hidden = widget.options.hidden = hidden
  // Older editors would leave a gap.
  if (hidden) widget.computeSize = () => [0, -4]
  else delete widget.computeSize
}
