// What the panel, the banner and the nodes show. All but the machine belongs to the workflow on screen.
import { app } from '../../scripts/app.js'
import { allNodes, isOurs } from './graph.js'

export const MANAGE_ALL = 'Stagehand.ManageAllWorkflows'

export const state = {
  machine: null,
  workflow: null, // the editor's object for the open tab
  prompt: null, // the graph that the plans are for
  plan: null, // on this machine
  whatIf: null, // the user's choice of hardware
  imagined: null, // the machine and plan for that choice
  run: null, // the last run's prompt and report
  running: null, // the stage that is under way, and its steps
  remarks: [], // on the last conversion
  error: null,
  isAway: false, // the server
  isPlanning: false,
  isAdvising: false,
  isWaiting: false, // for the user to ask for a plan
  isPanelOpen: false
}

const listeners = []

export function subscribe(listener) {
  listeners.push(listener)
}

export function update(changes) {
  Object.assign(state, changes)
  for (const listener of listeners) listener(changes)
}

export function managesAll() {
  return app.extensionManager.setting.get(MANAGE_ALL) === true
}

export function usesStagehand() {
  return managesAll() || allNodes().some((node) => isOurs(node.comfyClass))
}
