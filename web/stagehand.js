import { api } from '../../scripts/api.js'
import { app } from '../../scripts/app.js'
import { showAlerts } from './alerts.js'
import { convertBack, convertWorkflow } from './convert.js'
import { element } from './dom.js'
import { showExampleNote } from './examples.js'
import { hidePanel, showPanel } from './panel.js'
import { followGraph, forgetPlan, planSoon, readMachine } from './planning.js'
import { followRuns } from './runs.js'
import { MANAGE_ALL, state, subscribe, update } from './state.js'
import { equip, isFolded, showAllSettings, updateWidgets } from './widgets.js'

const TAB = 'stagehand'
const COMMANDS = [
  { id: 'Stagehand.Convert', label: 'Convert to Stagehand', icon: 'pi pi-sync', function: convertWorkflow },
  { id: 'Stagehand.ConvertBack', label: 'Convert back to stock', icon: 'pi pi-replay', function: convertBack }
]
const SHOW_ALL = {
  id: 'Stagehand.ShowAllSettings',
  label: 'Show all settings',
  icon: 'pi pi-sliders-h',
  function: () => showAllSettings([...app.canvas.selectedItems])
}

function openPanel() {
  if (!state.isPanelOpen) app.extensionManager.command.execute(`Workspace.ToggleSidebarTab.${TAB}`)
}

app.registerExtension({
  name: 'Stagehand',
  commands: [...COMMANDS, SHOW_ALL],
  settings: [
    {
      id: MANAGE_ALL,
      category: ['Stagehand', 'Workflows', 'ManageAllWorkflows'],
      name: 'Manage all workflows',
      tooltip: 'Converts each prompt as it is queued. The workflow stays as it is.',
      type: 'boolean',
      defaultValue: false,
      onChange: (value, before) => before !== undefined && planSoon({ again: true })
    }
  ],
  menuCommands: [{ path: ['Edit'], commands: COMMANDS.map((each) => each.id) }],
  getCanvasMenuItems: () => COMMANDS.map((each) => ({ content: each.label, callback: () => each.function() })),
  getNodeMenuItems: (node) =>
    isFolded(node) ? [{ content: SHOW_ALL.label, callback: () => showAllSettings([node]) }] : [],
  // Under Nodes 2.0 an older editor has no entries of packs in a node's menu.
  getSelectionToolboxCommands: (item) => (isFolded(item) ? [SHOW_ALL.id] : []),
  nodeCreated: equip,

  afterConfigureGraph() {
    update({ remarks: [] })
    forgetPlan()
  },

  setup() {
    const href = new URL('stagehand.css', import.meta.url)
    document.head.append(element('link', { rel: 'stylesheet', href }))
    app.extensionManager.registerSidebarTab({
      id: TAB,
      title: 'Stagehand',
      label: 'Stagehand',
      tooltip: 'Stagehand: will it fit?',
      icon: 'pi pi-chart-bar',
      type: 'custom',
      render: showPanel,
      destroy: hidePanel
    })
    showAlerts(openPanel)
    subscribe((changes) => {
      if ('machine' in changes) updateWidgets()
      if ('workflow' in changes) showExampleNote(changes.workflow)
    })
    api.addEventListener('reconnecting', readMachine)
    api.addEventListener('reconnected', () => planSoon({ again: true }))
    // The first runs teach the server this machine's speed.
    const lacksRates = () => state.isPanelOpen && state.plan && state.plan.rates !== 'measured'
    api.addEventListener('execution_success', () => lacksRates() && planSoon({ again: true }))
    followRuns()
    followGraph()
  },

  // The list of files has been read again, so one that was missing may be there.
  refreshComboInNodes: () => planSoon({ again: true })
})
