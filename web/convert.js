// The rules are the server's, so the editor and the API convert alike.
import { app } from '../../scripts/app.js'
import { count } from './dom.js'
import { activeWorkflow, edit, frames, rootGraph } from './graph.js'
import { server } from './server.js'
import { update } from './state.js'

const MAX_TRIES = 10
const WORDS = {
  stagehand: ['Converted to Stagehand', 'No stock loader, sampler or VAE node could be replaced.'],
  stock: ['Converted back to stock', 'No Stagehand node could be replaced.']
}

export const convertWorkflow = () => convert('stagehand')
export const convertBack = () => convert('stock')

async function convert(to) {
  const tell = (severity, summary, detail) => app.extensionManager.toast.add({ severity, summary, detail, life: 8000 })
  try {
    const { before, workflow, skipped, notes } = await convertedAsItIsNow(to)
    const remarks = [...skipped, ...notes]
    const more = remarks.length ? ` The Stagehand panel has ${count(remarks.length, 'remark')}.` : ''
    if (classes(workflow) === classes(before)) {
      tell('info', 'Nothing to convert', WORDS[to][1] + more)
    } else {
      await load(workflow, activeWorkflow()?.changeTracker)
      tell(notes.length ? 'warn' : 'success', WORDS[to][0], `Undo takes it back.${more}`)
    }
    update({ remarks })
  } catch (error) {
    tell('error', 'Not converted', error.message)
  }
}

/** An edit that is made while the server works is converted too. */
async function convertedAsItIsNow(to) {
  const open = activeWorkflow()
  const content = ({ extra, ...workflow }) => JSON.stringify(workflow) // `extra` has the view
  for (let tries = 0; tries < MAX_TRIES; tries++) {
    const before = snapshot()
    const answer = await server.convert(before, to)
    if (activeWorkflow() !== open) break
    edit(() => {}) // so that undo comes back to the very latest state
    if (content(snapshot()) === content(before)) return { before, ...answer }
  }
  throw new Error('The workflow changed meanwhile. Convert it again.')
}

function snapshot() {
  return JSON.parse(JSON.stringify(rootGraph().serialize()))
}

function classes(workflow) {
  const graphs = [workflow, ...(workflow.definitions?.subgraphs ?? [])]
  return String(graphs.flatMap((graph) => graph.nodes.map((node) => `${node.id} ${node.type}`)).sort())
}

/** As the editor redoes a step. Where it cannot, the result gets a tab of its own and the original stays. */
async function load(workflow, tracker) {
  if (!tracker?.updateState) return app.loadGraphData(workflow)
  const open = activeWorkflow()
  await tracker.updateState([workflow], tracker.undoQueue)
  tracker.redoQueue.length = 0
  // The editor writes a graph a little differently from the server, and would take that for another step.
  tracker.beforeChange()
  tracker.activeState = snapshot()
  await frames(3)
  if (activeWorkflow() === open) tracker.activeState = snapshot()
  tracker.changeCount--
}
