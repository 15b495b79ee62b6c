// What a user can do about a plan: follow its advice, or run all the same.
import { app } from '../../scripts/app.js'
import { edit, nodeAt, setValue, widgetOf } from './graph.js'
import { look } from './planning.js'
import { claimer } from './runs.js'
import { server } from './server.js'

function tellOf(summary, detail) {
  app.extensionManager.toast.add({ severity: 'error', summary, detail, life: 8000 })
}

export function applyAdvice(changes) {
  if (changes[0].class_type) return addNode(...changes)
  const widgets = changes.map(({ node_id, input }) => widgetFor(String(node_id), input))
  if (widgets.includes(undefined)) {
    const { node_id, input } = changes[widgets.indexOf(undefined)]
    return tellOf('Not applied', `Node ${node_id} has no ${input} to set here. Make the change by hand.`)
  }
  edit(() => {}) // so that undo comes back to the very latest state
  edit(() => changes.forEach(({ value }, index) => setValue(widgets[index], value)))
  look()
}

/** Adds a node with one setting, and connects it to the input that the second change names. */
function addNode(setting, link) {
  const target = nodeAt(link.node_id)
  if (!target) return tellOf('Not applied', `There is no node ${link.node_id} any more.`)
  edit(() => {})
  edit(() => {
    const node = window.LiteGraph.createNode(setting.class_type)
    const top = Math.min(...target.graph.nodes.map((each) => each.pos[1]))
    node.pos = [target.pos[0], top - node.size[1] - 80]
    target.graph.add(node)
    setValue(widgetOf(node, setting.input), setting.value)
    node.connect(0, target, target.findInputSlot(link.input))
  })
  look()
}

/** The widget that gives an input its value. It may be a primitive's, or that of the subgraph around it. */
function widgetFor(path, name) {
  const node = nodeAt(path)
  const link = node?.graph.links.get(node.inputs?.find((each) => each.name === name)?.link)
  if (!link) return node && widgetOf(node, name)
  if (link.origin_id === node.graph.inputNode?.id) {
    return widgetFor(path.replace(/:[^:]*$/, ''), node.graph.inputs[link.origin_slot].name)
  }
  const source = node.graph.getNodeById(link.origin_id)
  return source?.type === 'PrimitiveNode' ? source.widgets[0] : undefined
}

/** For a refusal for memory, the best advice knows the value that works, and the node to set it on. */
export function wayOut(plan, blocker) {
  const advice = plan.forceable ? plan.advice[0] : undefined
  const change = advice?.changes.find((each) => nodeAt(each.node_id))
  return { advice, nodeId: change?.node_id ?? blocker.node_id }
}

export async function runAnyway() {
  try {
    const claim = claimer()
    const { output, workflow } = await app.graphToPrompt()
    claim([(await server.force(output, workflow)).prompt_id])
  } catch (error) {
    tellOf('Not queued', error.message)
  }
}
