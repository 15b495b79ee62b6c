// Newer editors zoom out until all of a template is in view, where no text can be read.
import { app } from '../../scripts/app.js'
import { frames, rootGraph } from './graph.js'

const SCALE = 1
const MARGIN = [110, 150] // clear of the editor's bars
const seen = new WeakSet()

/** Shows an example's note when its tab first opens. */
export async function showExampleNote(workflow) {
  if (!workflow?.isTemporary || seen.has(workflow)) return
  seen.add(workflow)
  await frames(2)
  const note = rootGraph().nodes.find((node) => node.properties?.stagehand_example)
  const { ds } = app.canvas
  if (!note || ds.scale >= SCALE) return
  ds.scale = SCALE
  ds.offset = MARGIN.map((pixels, axis) => pixels / SCALE - note.pos[axis])
  app.canvas.setDirty(true, true)
}
