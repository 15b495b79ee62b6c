// An invalid plan, shown on the canvas whether or not the panel is open.
import { app } from '../../scripts/app.js'
import { canRunAnyway, runAnyway } from './actions.js'
import { foreignCards } from './cards.js'
import { button, element } from './dom.js'
import { goTo, isOurs, nodeAt } from './graph.js'
import { state, subscribe } from './state.js'

const banner = element('div', { className: 'stagehand-banner', role: 'alert' })
const badge = () => new window.LGraphBadge({ text: 'cannot run', fgColor: '#fff', bgColor: '#b3261e' })
let marked = []
let dismissed = null // a message that the user has closed

export function showAlerts(openPanel) {
  subscribe((changes) => {
    if (!('plan' in changes || 'isPanelOpen' in changes)) return
    // Stagehand refuses no run that has none of its nodes, and a graph with no output is still being built.
    const isOurRun = Object.values(state.prompt ?? {}).some((node) => isOurs(node.class_type))
    const isRun = isOurRun && !state.plan.warnings.some((each) => each.code === 'no_output')
    const blockers = isRun ? state.plan.blockers : []
    mark(blockers)
    const [{ message, node_id } = {}, ...others] = blockers
    if (!message || message === dismissed) return banner.remove()
    dismissed = null
    const dismiss = () => {
      dismissed = message
      banner.remove()
    }
    banner.replaceChildren(
      element('strong', {}, 'This run will be refused.'),
      element('span', {}, message, others.length && ` (${others.length} more)`),
      ...[
        node_id != null && button('Go to node', () => goTo(node_id)),
        canRunAnyway(state.plan) && button('Run anyway', runAnyway),
        !state.isPanelOpen && button(foreignCards().size ? 'Remap cards' : 'Show plan', openPanel),
        button('×', dismiss, { ariaLabel: 'Close' })
      ].filter(Boolean)
    )
    document.body.append(banner)
  })
}

/** Each blocker's node, and the subgraph nodes around it. */
function mark(blockers) {
  for (const node of marked.filter((each) => each.badges.includes(badge))) {
    node.badges.splice(node.badges.indexOf(badge), 1)
  }
  const paths = blockers.map((each) => String(each.node_id).split(':'))
  const nodes = paths.flatMap((path) => path.map((_, depth) => nodeAt(path.slice(0, depth + 1).join(':'))))
  marked = [...new Set(nodes)].filter((node) => node?.badges)
  for (const node of marked) node.badges.push(badge)
  app.canvas?.setDirty(true, true)
}
