import { api } from '../../scripts/api.js'
import { app } from '../../scripts/app.js'
import { showAlerts } from './alerts.js'
import { convertWorkflow } from './convert.js'
import { element } from './dom.js'
import { hidePanel, showPanel } from './panel.js'
import { MANAGE_ALL, noteRun, planSoon, state, subscribe, update } from './state.js'
import { equip, menuItems, updateWidgets } from './widgets.js'

const TAB = 'stagehand'
const CONVERT = 'Stagehand.Convert'
let workflow = null

function openPanel() {
  if (!state.isPanelOpen) app.extensionManager.command.execute(`Workspace.ToggleSidebarTab.${TAB}`)
}

app.registerExtension({
  name: 'Stagehand',
  commands: [{ id: CONVERT, label: 'Convert to Stagehand', icon: 'pi pi-sync', function: convertWorkflow }],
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
  menuCommands: [{ path: ['Edit'], commands: [CONVERT] }],
  getCanvasMenuItems: () => [{ content: 'Convert to Stagehand', callback: () => convertWorkflow() }],
  getNodeMenuItems: menuItems,
  nodeCreated: equip,

  afterConfigureGraph() {
    update({ prompt: null, plan: null, imagined: null, skipped: [] })
    planSoon()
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
      // A run's peaks belong to the workflow that it came from.
      const open = app.extensionManager.workflow?.activeWorkflow
      if (changes.plan && workflow !== (workflow = open)) update({ run: null })
    })
    api.addEventListener('graphChanged', () => planSoon())
    api.addEventListener('reconnected', () => planSoon({ again: true }))
    for (const type of ['execution_success', 'execution_error', 'execution_interrupted']) {
      api.addEventListener(type, ({ detail }) => noteRun(detail.prompt_id))
    }
    planSoon()
  },

  // The list of files has been read again, so one that was missing may be there.
  refreshComboInNodes: () => planSoon({ again: true })
})
