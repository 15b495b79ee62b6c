// The rules are the server's, so the editor and the API convert alike.
import { app } from '../../scripts/app.js'
import { count } from './dom.js'
import { edit, rootGraph } from './graph.js'
import { server } from './server.js'
import { update } from './state.js'

export async function convertWorkflow() {
  const { toast, workflow: workflows } = app.extensionManager
  const tell = (severity, summary, detail) => toast.add({ severity, summary, detail, life: 8000 })
  try {
    edit(() => {}) // so that undo comes back to the very latest state
    const open = workflows.activeWorkflow
    const before = rootGraph().serialize()
    const { workflow, skipped } = await server.convert(before)
    if (workflows.activeWorkflow !== open || classes(rootGraph().serialize()) !== classes(before)) {
      throw new Error('The workflow changed meanwhile. Convert it again.')
    }
    const left = skipped.length ? ` ${count(skipped.length, 'node')} stayed: see the Stagehand panel.` : ''
    if (classes(workflow) === classes(before)) {
      tell('info', 'Nothing to convert', `No stock loader, sampler or VAE node could be replaced.${left}`)
    } else {
      await load(workflow, open?.changeTracker)
      tell('success', 'Converted to Stagehand', `Undo brings the stock nodes back.${left}`)
    }
    update({ skipped })
  } catch (error) {
    tell('error', 'Not converted', error.message)
  }
}

function classes(workflow) {
  const graphs = [workflow, ...(workflow.definitions?.subgraphs ?? [])]
  return String(graphs.flatMap((graph) => graph.nodes.map((node) => `${node.id} ${node.type}`)))
}

/** As the editor redoes a step. Where it cannot, the result gets a tab of its own and the original stays. */
async function load(workflow, tracker) {
  if (!tracker?.updateState) return app.loadGraphData(workflow)
  await tracker.updateState([workflow], tracker.undoQueue)
  tracker.redoQueue.length = 0
}
